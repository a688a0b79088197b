#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "text/tokenizer/steps.h"
#include "text/tokenizer/unicode.h"

// GGUF vocabularies, read and written. A file names its steps instead of listing them.
namespace plancha::text {
namespace {

using Kind = ModelDescription::Kind;
using Type = GgufVocabulary::Type;

constexpr std::string_view kNfc = R"([{"type": "NFC"}])";

/// A byte-level pre-tokenizer, as the models that gave it its name define it in tokenizer.json.
struct NamedPreTokenizer {
  std::vector<std::string_view> names;  // the first is the one written
  std::string steps;
  bool ignore_merges = false, add_bos = false, nfc = false;
};

std::string split_step(std::string_view regex) {
  return formatted(R"({{"type": "Split", "pattern": {{"Regex": "{}"}}}})", replace_all(regex, "\\", "\\\\"));
}

const std::vector<NamedPreTokenizer>& named_pre_tokenizers() {
  static const auto table = []() -> std::vector<NamedPreTokenizer> {
    const std::string gpt2 = R"({"type": "ByteLevel"})",
                      bytes = R"(, {"type": "ByteLevel", "use_regex": false})";
    const std::string words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|)";
    const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)",
                      rest = R"(| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces;
    const std::string llama3 = split_step(words + R"(\p{N}{1,3})" + rest) + bytes;
    const std::string qwen2 = split_step(words + R"(\p{N})" + rest) + bytes;
    const std::string tekken =
        split_step(R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
                   R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
                   R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*)" +
                   spaces) +
        bytes;
    const std::string unnamed = split_step(R"([\p{P}$+<=>^~|]+)") + "," + split_step(kGpt2Words) + "," +
                                split_step(R"(\p{N}+)") + "," + split_step("[0-9][0-9][0-9]") + bytes;
    return {
        {{"gpt-2", "roberta-bpe", "phi-2", "olmo", "mpt"}, gpt2},
        {{"smollm", "starcoder", "refact", "command-r", "minerva-7b"},
         R"({"type": "Digits", "individual_digits": true},)" + gpt2},
        {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3"},
         .steps = llama3,
         .ignore_merges = true,
         .add_bos = true},
        {{"smaug-bpe", "dbrx"}, llama3},
        {.names = {"qwen2", "deepseek-r1-qwen"}, .steps = qwen2, .nfc = true},
        {{"stablelm2"}, qwen2},
        {.names = {"tekken", "pixtral"}, .steps = tekken, .ignore_merges = true, .add_bos = true},
        {{"default", ""}, unnamed},
    };
  }();
  return table;
}

const NamedPreTokenizer& find_pre_tokenizer(std::string_view name) {
  for (const NamedPreTokenizer& known : named_pre_tokenizers()) {
    if (std::ranges::count(known.names, name) > 0) return known;
  }
  fail(ErrorKind::kUnsupported, "the pre-tokenizer {} is not supported", name);
}

bool is_added(Type type) {
  return type == Type::kControl || type == Type::kUserDefined || type == Type::kUnknown;
}

/// llama.cpp marks the tokens that start a word, where WordPiece marks those that continue one.
std::string word_piece_spelling(const std::string& token, Type type) {
  if (token.starts_with(kSpaceMark)) return token.substr(kSpaceMark.size());
  return is_added(type) || (token.starts_with('[') && token.ends_with(']')) ? token : "##" + token;
}

/// SentencePiece joins whichever two neighbours make the token with the highest score.
void derive_merges(const GgufVocabulary& vocabulary, ModelDescription& model) {
  std::vector<float> falling = vocabulary.scores;
  std::ranges::sort(falling, std::greater<>());
  for (int32_t id = 0; id < model.tokens.size(); ++id) {
    if (vocabulary.types[id] != Type::kNormal) continue;
    const std::string_view text = model.tokens[id];
    const auto rank =
        std::ranges::lower_bound(falling, vocabulary.scores[id], std::greater<>()) - falling.begin();
    for (size_t cut = 1; cut < text.size(); ++cut) {
      const int32_t left = is_continuation(text[cut]) ? kNoToken : model.tokens.find(text.substr(0, cut));
      const int32_t right = left == kNoToken ? kNoToken : model.tokens.find(text.substr(cut));
      if (right != kNoToken) model.merges.push_back({left, right, id, int32_t(rank)});
    }
  }
}

void require_scores(const GgufVocabulary& vocabulary) {
  if (vocabulary.scores.empty() ||
      std::ranges::any_of(vocabulary.scores, [](float score) { return std::isnan(score); })) {
    fail(ErrorKind::kBadFile, "the vocabulary's scores are missing or not numbers");
  }
}

/// The token's id, if the file has one there.
int32_t id_or(std::optional<int32_t> id, int32_t fallback, const Description& description) {
  return id.value_or(fallback < description.model.tokens.size() ? fallback : kNoToken);
}

void read_byte_level(const GgufVocabulary& vocabulary, Description& description) {
  use_pre_tokenizer(vocabulary.pre, description);
  if (vocabulary.nfc) description.normalizers = parse_steps(*vocabulary.nfc ? kNfc : "[]");
  if (vocabulary.merges.empty()) fail(ErrorKind::kBadFile, "the vocabulary has no merges");
  description.model.merges.reserve(vocabulary.merges.size());
  for (const std::string& merge : vocabulary.merges) description.model.add_merge(merge);
  description.decoders = byte_level_decoder();
}

void read_sentence_piece(const GgufVocabulary& vocabulary, Description& description) {
  require_scores(vocabulary);
  derive_merges(vocabulary, description.model);
  description.model.byte_fallback = description.model.fuse_unknown = true;
  description.model.unknown = id_or(vocabulary.unknown, 0, description);
  const bool prefix = vocabulary.add_space_prefix.value_or(true);
  description.normalizers = parse_steps(formatted(
      R"([{{"type": "Prepend", "prepend": "{}"}}, {{"type": "Replace", "pattern": {{"String": " "}}, "content": "▁"}}])",
      prefix ? kSpaceMark : ""));
  description.decoders = byte_fallback_decoder(prefix);
}

void read_word_piece(const GgufVocabulary& vocabulary, Description& description) {
  description.model.kind = Kind::kWordPiece;
  description.model.unknown = id_or(vocabulary.unknown, 100, description);
  // Older files do not say whether they are cased, but only a cased vocabulary has capitals.
  const bool lowercase = vocabulary.lowercase.value_or(description.model.tokens.find("A") == kNoToken);
  use_bert_steps(description, lowercase, vocabulary.strip_accents.value_or(lowercase), true);
}

void read_unigram(const GgufVocabulary& vocabulary, Description& description) {
  require_scores(vocabulary);
  description.model.kind = Kind::kUnigram;
  description.model.unknown = id_or(vocabulary.unknown, 2, description);
  description.model.scores.assign(vocabulary.scores.begin(), vocabulary.scores.end());
  description.charsmap = vocabulary.precompiled_charsmap;
  use_unigram_steps(description, vocabulary.add_space_prefix.value_or(true));
}

void read_special_tokens(const GgufVocabulary& vocabulary, Description& description) {
  const bool llama = vocabulary.model == "llama", bert = vocabulary.model == "bert",
             t5 = vocabulary.model == "t5";
  const int32_t bos = id_or(vocabulary.bos, llama ? 1 : bert ? 101 : kNoToken, description);
  const int32_t eos = id_or(vocabulary.eos, llama ? 2 : t5 ? 1 : kNoToken, description);
  const int32_t separator = id_or(vocabulary.separator, bert ? 102 : kNoToken, description);
  for (const auto& [name, id] :
       std::map<std::string, int32_t>{{"bos_token", bos},
                                      {"eos_token", eos},
                                      {"sep_token", separator},
                                      {"unk_token", vocabulary.unknown.value_or(description.model.unknown)},
                                      {"pad_token", vocabulary.padding.value_or(kNoToken)},
                                      {"mask_token", vocabulary.mask.value_or(kNoToken)}}) {
    if (!description.model.tokens[id].empty())
      description.special_tokens[name] = description.model.tokens[id];
  }
  for (const std::optional<int32_t> id : {vocabulary.end_of_turn, vocabulary.end_of_message}) {
    if (id) description.turn_ends.push_back(*id);
  }
  if (bert) return description.enclose(bos, separator, kNoToken, 1);
  const bool usual_bos = llama || (vocabulary.model == "gpt2" && find_pre_tokenizer(vocabulary.pre).add_bos);
  const int32_t open = vocabulary.add_bos.value_or(usual_bos) ? bos : kNoToken;
  const int32_t close = vocabulary.add_eos.value_or(t5) ? eos : kNoToken;
  const bool separates = vocabulary.add_separator.value_or(vocabulary.pre == "roberta-bpe");
  description.enclose(open, close, separates ? separator : open, separates || t5 ? 0 : 1);
}

/// All that a list of pre-tokenizers does, in a form that can be compared.
std::string summary(const Steps& steps) {
  std::string text;
  for (const Config& step : steps) {
    text += formatted("{} {} {} {} {} {} {};", step.get<std::string>("type"),
                      step.get<Config>("pattern", {}).dump(), step.get<std::string>("behavior", "Isolated"),
                      step.get<bool>("invert", false), step.get<bool>("individual_digits", false),
                      step.get<bool>("add_prefix_space", false), step.get<bool>("use_regex", true));
  }
  return text;
}

[[noreturn]] void cannot_write(const Description& description) {
  fail(ErrorKind::kUnsupported, "{}: GGUF has no name for this tokenizer's steps", description.file);
}

void write_byte_level(const Description& description, GgufVocabulary& vocabulary) {
  const ModelDescription& model = description.model;
  const bool nfc = find_step(description.normalizers, "NFC") != nullptr;
  const auto& table = named_pre_tokenizers();
  const auto known = std::ranges::find_if(table, [&](const NamedPreTokenizer& named) {
    return named.ignore_merges == model.ignore_merges && (nfc || !named.nfc) &&
           summary(parse_steps("[" + named.steps + "]")) == summary(description.pre_tokenizers);
  });
  if (known == table.end() || description.normalizers.size() != size_t(nfc)) cannot_write(description);
  vocabulary.model = "gpt2";
  vocabulary.pre = known->names[0];
  vocabulary.nfc = nfc;
  for (const Merge& merge : model.merges) {
    vocabulary.merges.push_back(formatted("{} {}", model.tokens[merge.left], model.tokens[merge.right]));
  }
}

void write_sentence_piece(const Description& description, GgufVocabulary& vocabulary) {
  const Config* metaspace = find_step(description.pre_tokenizers, "Metaspace");
  const Config* prepend = find_step(description.normalizers, "Prepend");
  if (description.pre_tokenizers.size() != (metaspace ? 1 : 0)) cannot_write(description);
  vocabulary.model = "llama";
  vocabulary.add_space_prefix = metaspace ? Metaspace(*metaspace).scheme != "never"
                                          : prepend && !short_setting(*prepend, "prepend").empty();
  // A token scores by its earliest merge.
  const std::vector<Merge>& merges = description.model.merges;
  vocabulary.scores.assign(vocabulary.tokens.size(), -1e9F);
  for (const Merge& merge : merges) {
    vocabulary.scores[merge.merged] = std::max(vocabulary.scores[merge.merged], -float(merge.rank));
  }
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    if (fallback_byte(vocabulary.tokens[id])) vocabulary.types[id] = Type::kByte;
  }
}

void write_word_piece(const Description& description, GgufVocabulary& vocabulary) {
  const Config* normalizer = find_step(description.normalizers, "BertNormalizer");
  if (normalizer == nullptr || description.model.continuation != "##") cannot_write(description);
  vocabulary.model = "bert";
  vocabulary.lowercase = normalizer->get<bool>("lowercase", true);
  vocabulary.strip_accents = normalizer->get<bool>("strip_accents", *vocabulary.lowercase);
  vocabulary.separator = vocabulary.eos;
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    std::string& token = vocabulary.tokens[id];
    if (vocabulary.types[id] != Type::kNormal) continue;
    token = token.starts_with("##") && token != "##" ? token.substr(2) : std::string(kSpaceMark) + token;
  }
}

void write_unigram(const Description& description, GgufVocabulary& vocabulary) {
  const Config* metaspace = find_step(description.pre_tokenizers, "Metaspace");
  if (metaspace == nullptr) cannot_write(description);
  vocabulary.model = "t5";
  vocabulary.scores.assign(description.model.scores.begin(), description.model.scores.end());
  vocabulary.scores.resize(vocabulary.tokens.size());
  vocabulary.precompiled_charsmap = description.charsmap;
  vocabulary.add_space_prefix = Metaspace(*metaspace).scheme != "never";
  vocabulary.remove_extra_whitespaces = true;
}

void write_tokens(const Description& description, GgufVocabulary& vocabulary) {
  const auto put = [&](size_t id, std::string_view text, Type type) {
    while (vocabulary.tokens.size() <= id) {
      vocabulary.tokens.push_back(formatted("[PAD{}]", vocabulary.tokens.size()));
      vocabulary.types.push_back(Type::kUnused);
    }
    if (text.empty()) return;
    vocabulary.tokens[id] = text;
    vocabulary.types[id] = type;
  };
  for (int32_t id = 0; id < description.model.tokens.size(); ++id)
    put(id, description.model.tokens[id], Type::kNormal);
  for (const AddedToken& token : description.added)
    put(token.id, token.text, token.special ? Type::kControl : Type::kUserDefined);
}

void write_special_tokens(const Description& description, GgufVocabulary& vocabulary) {
  const auto id = [&](const std::string& name) -> std::optional<int32_t> {
    if (!description.special_tokens.contains(name)) return std::nullopt;
    return std::ranges::find(vocabulary.tokens, description.special_tokens.at(name)) -
           vocabulary.tokens.begin();
  };
  const std::vector<LayoutPart>& single = description.single;
  vocabulary.add_bos = !single.empty() && single.front().token >= 0;
  vocabulary.add_eos = !single.empty() && single.back().token >= 0;
  if (single.size() != size_t(1 + *vocabulary.add_bos + *vocabulary.add_eos)) cannot_write(description);
  vocabulary.bos = *vocabulary.add_bos ? single.front().token : id("bos_token");
  vocabulary.eos = *vocabulary.add_eos ? single.back().token : id("eos_token");
  vocabulary.unknown = description.model.unknown == kNoToken ? id("unk_token") : description.model.unknown;
  vocabulary.separator = id("sep_token");
  vocabulary.padding = id("pad_token");
  vocabulary.mask = id("mask_token");
  if (vocabulary.separator) vocabulary.add_separator = true;
}

}  // namespace

void use_pre_tokenizer(std::string_view name, Description& description) {
  const NamedPreTokenizer& named = find_pre_tokenizer(name);
  description.pre_tokenizers = parse_steps("[" + named.steps + "]");
  if (named.nfc) description.normalizers = parse_steps(kNfc);
  description.model.ignore_merges = named.ignore_merges;
}

Description read_gguf_tokenizer(const GgufVocabulary& vocabulary) {
  static const std::map<std::string, void (*)(const GgufVocabulary&, Description&)> readers{
      {"gpt2", read_byte_level},
      {"llama", read_sentence_piece},
      {"bert", read_word_piece},
      {"t5", read_unigram}};
  Description description{.file = vocabulary.file, .chat_templates = vocabulary.chat_templates};
  naming_file(vocabulary.file, [&] {
    if (!readers.contains(vocabulary.model)) {
      fail(ErrorKind::kUnsupported, "the tokenizer model {} is not supported", vocabulary.model);
    }
    TokenTable& tokens = description.model.tokens = TokenTable(vocabulary.tokens.size());
    for (const std::string& token : vocabulary.tokens) {
      const int32_t id = tokens.size();
      const Type type = vocabulary.types[id];
      tokens.add(id, type == Type::kUnused        ? ""
                     : vocabulary.model == "bert" ? word_piece_spelling(token, type)
                                                  : token);
      if (is_added(type) && !tokens[id].empty()) {
        description.added.push_back({std::string(tokens[id]), id, type != Type::kUserDefined});
      }
    }
    readers.at(vocabulary.model)(vocabulary, description);
    read_special_tokens(vocabulary, description);
  });
  return description;
}

GgufVocabulary write_gguf_tokenizer(const Description& description) {
  GgufVocabulary vocabulary{
      .file = description.file, .pre = "default", .chat_templates = description.chat_templates};
  write_tokens(description, vocabulary);
  write_special_tokens(description, vocabulary);
  if (description.model.kind == Kind::kWordPiece) {
    write_word_piece(description, vocabulary);
  } else if (description.model.kind == Kind::kUnigram) {
    write_unigram(description, vocabulary);
  } else if (description.model.byte_fallback) {
    write_sentence_piece(description, vocabulary);
  } else {
    write_byte_level(description, vocabulary);
  }
  return vocabulary;
}

}  // namespace plancha::text
