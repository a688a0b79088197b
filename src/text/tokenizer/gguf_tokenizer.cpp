#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/tokenizer/gguf_record.h"
#include "text/tokenizer/named_pre_tokenizers.h"
#include "text/tokenizer/steps.h"
#include "text/tokenizer/unicode.h"

// Reads a GGUF vocabulary. A file names its steps instead of listing them.
namespace plancha::text {
namespace {

using Kind = ModelDescription::Kind;
using Type = GgufVocabulary::Type;

bool is_added(Type type) {
  return type == Type::kControl || type == Type::kUserDefined || type == Type::kUnknown;
}

/// llama.cpp marks the tokens that start a word, where WordPiece marks those that continue one.
std::string word_piece_spelling(const std::string& token, Type type) {
  if (token.starts_with(kSpaceMark)) return token.substr(kSpaceMark.size());
  return is_added(type) || (token.starts_with('[') && token.ends_with(']')) ? token : "##" + token;
}

/// Gemma's BPE by merges, whose tokens mark spaces as SentencePiece's do.
bool is_gemma4(const GgufVocabulary& vocabulary) {
  return vocabulary.model == "gemma4" || (vocabulary.model == "gpt2" && vocabulary.pre == "gemma4");
}

void read_scores(const GgufVocabulary& vocabulary, ModelDescription& model) {
  if (vocabulary.scores.empty() ||
      std::ranges::any_of(vocabulary.scores, [](float score) { return std::isnan(score); })) {
    fail(ErrorKind::kBadFile, "the vocabulary's scores are missing or not numbers");
  }
  model.scores.assign(vocabulary.scores.begin(), vocabulary.scores.end());
}

void read_merges(const GgufVocabulary& vocabulary, ModelDescription& model) {
  if (vocabulary.merges.empty()) fail(ErrorKind::kBadFile, "the vocabulary has no merges");
  model.merges.reserve(vocabulary.merges.size());
  for (const std::string& merge : vocabulary.merges) model.add_merge(merge);
}

/// The token's id, if the file has one there.
int32_t id_or(std::optional<int32_t> id, int32_t fallback, const Description& description) {
  return id.value_or(fallback < description.model.tokens.size() ? fallback : kNoToken);
}

void read_byte_level(const GgufVocabulary& vocabulary, Description& description) {
  use_pre_tokenizer(vocabulary.pre, description);
  if (vocabulary.nfc) description.normalizers = parse_steps(*vocabulary.nfc ? R"([{"type": "NFC"}])" : "[]");
  read_merges(vocabulary, description.model);
  description.decoders = byte_level_decoder();
}

void read_sentence_piece(const GgufVocabulary& vocabulary, Description& description) {
  ModelDescription& model = description.model;
  // Our exports keep the merges too, since scores give their order only nearly.
  if (is_gemma4(vocabulary) || !vocabulary.merges.empty()) {
    read_merges(vocabulary, model);
  } else {
    read_scores(vocabulary, model);
    model.derive_merges([&](int32_t id) { return vocabulary.types[id] == Type::kNormal; });
  }
  model.byte_fallback = model.fuse_unknown = true;
  model.unknown = id_or(vocabulary.unknown, is_gemma4(vocabulary) ? kNoToken : 0, description);
  const bool first = vocabulary.prepend_scheme == "first";
  const bool always = !first && vocabulary.add_space_prefix.value_or(!is_gemma4(vocabulary) &&
                                                                     vocabulary.prepend_scheme != "never");
  description.normalizers = parse_steps(
      formatted("[{}{}]", always ? R"({"type": "Prepend", "prepend": "▁"},)" : "", kMarkSpacesStep));
  if (first) description.pre_tokenizers = metaspace_steps("first");
  description.decoders = byte_fallback_decoder(first || always);
}

void read_word_piece(const GgufVocabulary& vocabulary, Description& description) {
  description.model.kind = Kind::kWordPiece;
  description.model.unknown = id_or(vocabulary.unknown, 100, description);
  // Older files do not say whether they are cased, but only a cased vocabulary has capitals.
  const bool lowercase = vocabulary.lowercase.value_or(description.model.tokens.find("A") == kNoToken);
  use_bert_steps(description, lowercase, vocabulary.strip_accents.value_or(lowercase), true);
}

void read_unigram(const GgufVocabulary& vocabulary, Description& description) {
  read_scores(vocabulary, description.model);
  description.model.kind = Kind::kUnigram;
  description.model.unknown = id_or(vocabulary.unknown, 2, description);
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
  const bool usual_bos = llama || is_gemma4(vocabulary) ||
                         (vocabulary.model == "gpt2" && find_pre_tokenizer(vocabulary.pre).add_bos);
  const int32_t open = vocabulary.add_bos.value_or(usual_bos) ? bos : kNoToken;
  const int32_t close = vocabulary.add_eos.value_or(t5) ? eos : kNoToken;
  if (vocabulary.pre == "modern-bert") return description.enclose(open, close, kNoToken, 0);
  const bool separates = vocabulary.add_separator.value_or(vocabulary.pre == "roberta-bpe");
  description.enclose(open, close, separates ? separator : open, separates || t5 ? 0 : 1);
}

/// What the source models say of their added tokens, and GGUF leaves out.
void restore_token_flags(const GgufVocabulary& vocabulary, Description& description) {
  const TokenTable& tokens = description.model.tokens;
  const bool phi3 = vocabulary.model == "llama" && tokens.find("<|placeholder1|>") != kNoToken &&
                    tokens.find("<|assistant|>") != kNoToken;
  for (AddedToken& token : description.added) {
    token.strip_right = phi3 && token.text != "<unk>" && token.text != "<s>" && token.text != "<|endoftext|>";
    token.strip_left =
        token.id == vocabulary.mask && (vocabulary.pre == "modern-bert" || vocabulary.pre == "roberta-bpe");
    // The converter makes those of tool calls ordinary, so that llama.cpp prints them.
    if (vocabulary.model == "gemma4" && token.text.starts_with('<') && token.text.contains('|'))
      token.special = true;
  }
}

}  // namespace

Description read_gguf_tokenizer(const GgufVocabulary& vocabulary) {
  static const std::map<std::string, void (*)(const GgufVocabulary&, Description&)> readers{
      {"gpt2", read_byte_level},
      {"llama", read_sentence_piece},
      {"gemma4", read_sentence_piece},
      {"bert", read_word_piece},
      {"t5", read_unigram}};
  Description description{.file = vocabulary.file,
                          .charsmap = vocabulary.precompiled_charsmap,
                          .chat_templates = vocabulary.chat_templates};
  naming_file(vocabulary.file, [&] {
    if (!readers.contains(vocabulary.model)) {
      fail(ErrorKind::kUnsupported, "the tokenizer model {} is not supported", vocabulary.model);
    }
    TokenTable& tokens = description.model.tokens = TokenTable(vocabulary.tokens.size());
    for (const std::string& token : vocabulary.tokens) {
      const int32_t id = tokens.size();
      const Type type = vocabulary.types[id];
      const std::string text = type == Type::kUnused        ? ""
                               : vocabulary.model == "bert" ? word_piece_spelling(token, type)
                                                            : token;
      // The converter turns an added token's marks back into spaces, but not in the merges.
      tokens.add(id, type == Type::kUserDefined && is_gemma4(vocabulary) ? replace_all(text, " ", kSpaceMark)
                                                                         : text);
      if (is_added(type) && !text.empty())
        description.added.push_back({text, id, type != Type::kUserDefined});
    }
    readers.at(is_gemma4(vocabulary) ? "gemma4" : vocabulary.model)(vocabulary, description);
    read_special_tokens(vocabulary, description);
    restore_token_flags(vocabulary, description);
    description.clean_up_spaces =
        description.model.kind != Kind::kBpe && vocabulary.clean_spaces.value_or(false);
    if (!vocabulary.record.empty())
      read_record(Config::parse(vocabulary.record, vocabulary.file), description);
  });
  return description;
}

}  // namespace plancha::text
