#include "text/tokenizer/description.h"

#include "base/error.h"

namespace plancha::text {

void ModelDescription::add_merge(std::string_view left, std::string_view right) {
  const Merge merge{tokens.find(left), tokens.find(right), tokens.find(std::string(left).append(right)),
                    int32_t(merges.size())};
  if (merge.left == kNoToken || merge.right == kNoToken || merge.merged == kNoToken) {
    fail(ErrorKind::kBadFile, "merge {} needs a token that the vocabulary lacks", merges.size());
  }
  merges.push_back(merge);
}

void ModelDescription::add_merge(std::string_view line) {
  const size_t space = line.find(' ', 1);
  if (space == std::string_view::npos) fail(ErrorKind::kBadFile, "merge {} is not a pair", merges.size());
  add_merge(line.substr(0, space), line.substr(space + 1));
}

Steps parse_steps(std::string_view list) { return Config::parse(list, "tokenizer").as<Steps>(); }

const Config* find_step(const Steps& steps, std::string_view type) {
  for (const Config& step : steps) {
    if (step.get<std::string>("type") == type) return &step;
  }
  return nullptr;
}

void Description::enclose(int32_t open, int32_t close, int32_t between, int32_t second_type) {
  const auto append = [](std::vector<LayoutPart>& layout, int32_t before, LayoutPart text, int32_t after) {
    if (before != kNoToken) layout.push_back({before, text.type_id});
    layout.push_back(text);
    if (after != kNoToken) layout.push_back({after, text.type_id});
  };
  single.clear();
  append(single, open, {LayoutPart::kFirstText}, close);
  pair = single;
  append(pair, between, {LayoutPart::kSecondText, second_type}, close);
}

Steps byte_level_decoder() { return parse_steps(R"([{"type": "ByteLevel"}])"); }

Steps byte_fallback_decoder(bool strip_first_space) {
  return parse_steps(formatted(
      R"([{{"type": "Replace", "pattern": {{"String": "▁"}}, "content": " "}}, {{"type": "ByteFallback"}},
          {{"type": "Fuse"}}, {{"type": "Strip", "content": " ", "start": {:d}}}])",
      strip_first_space));
}

void use_bert_steps(Description& description, bool lowercase, bool strip_accents, bool space_chinese) {
  description.normalizers = parse_steps(formatted(
      R"([{{"type": "BertNormalizer", "lowercase": {}, "strip_accents": {}, "handle_chinese_chars": {}}}])",
      lowercase, strip_accents, space_chinese));
  description.pre_tokenizers = parse_steps(R"([{"type": "BertPreTokenizer"}])");
  description.decoders = parse_steps(R"([{"type": "WordPiece"}])");
}

void use_unigram_steps(Description& description, bool add_prefix_space) {
  const std::string metaspace =
      formatted(R"({{"type": "Metaspace", "add_prefix_space": {}}})", add_prefix_space);
  description.normalizers = parse_steps(description.charsmap.empty() ? "[]" : R"([{"type": "Precompiled"}])");
  description.pre_tokenizers = parse_steps(R"([{"type": "WhitespaceSplit"}, )" + metaspace + "]");
  description.decoders = parse_steps("[" + metaspace + "]");
}

void naming_file(const std::string& file, const std::function<void()>& read) {
  try {
    read();
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with(file)) throw;
    fail(error.kind(), "{}: {}", file, error.what());
  }
}

}  // namespace plancha::text
