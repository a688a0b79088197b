#include "text/tokenizer/description.h"

#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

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

void ModelDescription::derive_merges(const std::function<bool(int32_t id)>& can_be_made) {
  std::vector<double> falling = scores;
  std::ranges::sort(falling, std::greater<>());
  for (int32_t id = 0; id < tokens.size(); ++id) {
    if (!can_be_made(id)) continue;
    const std::string_view text = tokens[id];
    const auto rank = std::ranges::lower_bound(falling, scores[id], std::greater<>()) - falling.begin();
    for (size_t cut = 1; cut < text.size(); ++cut) {
      const int32_t left = is_continuation(text[cut]) ? kNoToken : tokens.find(text.substr(0, cut));
      const int32_t right = left == kNoToken ? kNoToken : tokens.find(text.substr(cut));
      if (right != kNoToken) merges.push_back({left, right, id, int32_t(rank)});
    }
  }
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

Steps metaspace_steps(std::string_view scheme) {
  return parse_steps(
      formatted(R"([{{"type": "Metaspace", "prepend_scheme": "{}", "split": false}}])", scheme));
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
