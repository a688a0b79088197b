#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/gguf_record.h"
#include "text/tokenizer/named_pre_tokenizers.h"
#include "text/tokenizer/steps.h"

// Writes a GGUF vocabulary that llama.cpp reads as nearly as it can, and that we read exactly.
namespace plancha::text {
namespace {

using Kind = ModelDescription::Kind;
using Type = GgufVocabulary::Type;

[[noreturn]] void cannot_write(const Description& description) {
  fail(ErrorKind::kUnsupported, "{}: GGUF has no name for this tokenizer's steps", description.file);
}

void write_merges(const ModelDescription& model, GgufVocabulary& vocabulary) {
  for (const Merge& merge : model.merges)
    vocabulary.merges.push_back(formatted("{} {}", model.tokens[merge.left], model.tokens[merge.right]));
}

void write_byte_level(const Description& description, GgufVocabulary& vocabulary) {
  const bool nfc = find_step(description.normalizers, "NFC") != nullptr;
  const NamedPreTokenizer* named = match_pre_tokenizer(description);
  if (!named || description.normalizers.size() != size_t(nfc)) cannot_write(description);
  vocabulary.model = "gpt2";
  vocabulary.pre = named->names[0];
  vocabulary.nfc = nfc;
  write_merges(description.model, vocabulary);
}

void write_sentence_piece(const Description& description, GgufVocabulary& vocabulary) {
  const Config* metaspace = find_step(description.pre_tokenizers, "Metaspace");
  const Config* prepend = find_step(description.normalizers, "Prepend");
  // Gemma's split at spaces finds none, as they are marked by then.
  for (const Config& step : description.pre_tokenizers) {
    const Config pattern = step.get<Config>("pattern", {});
    if (&step != metaspace && !pattern.has("Strings") && pattern.get<std::string>("String", "") != " ")
      cannot_write(description);
  }
  if (metaspace) vocabulary.prepend_scheme = Metaspace(*metaspace).scheme;
  vocabulary.add_space_prefix = metaspace ? vocabulary.prepend_scheme != "never"
                                          : prepend && !short_setting(*prepend, "prepend").empty();
  const bool gemma4 = !*vocabulary.add_space_prefix && description.model.tokens.find("<turn|>") != kNoToken;
  vocabulary.model = gemma4 ? "gemma4" : "llama";
  // Merges that came from scores tie, which a list cannot say.
  if (description.model.scores.empty() || gemma4) write_merges(description.model, vocabulary);
  // A token scores by its earliest merge.
  const std::vector<Merge>& merges = description.model.merges;
  vocabulary.scores.assign(vocabulary.tokens.size(), -1e9F);
  for (const Merge& merge : merges) {
    vocabulary.scores[merge.merged] = std::max(vocabulary.scores[merge.merged], -float(merge.rank));
  }
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    if (fallback_byte(vocabulary.tokens[id])) vocabulary.types[id] = Type::kByte;
    // Gemma's runs of spaces. llama.cpp would print an added token's marks as they are.
    if (vocabulary.types[id] == Type::kUserDefined &&
        description.model.tokens[int32_t(id)].starts_with(kSpaceMark))
      vocabulary.types[id] = Type::kNormal;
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
  const auto is_special = [](LayoutPart part) { return part.token >= 0; };
  // Two stand between RoBERTa's texts, and one between BERT's.
  if (vocabulary.separator)
    vocabulary.add_separator =
        description.model.kind == Kind::kWordPiece || std::ranges::count_if(description.pair, is_special) > 3;
}

}  // namespace

GgufVocabulary write_gguf_tokenizer(const Description& description) {
  GgufVocabulary vocabulary{.file = description.file,
                            .pre = "default",
                            .precompiled_charsmap = description.charsmap,
                            .clean_spaces = description.clean_up_spaces,
                            .chat_templates = description.chat_templates};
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
  vocabulary.record = write_record(description, read_gguf_tokenizer(vocabulary));
  return vocabulary;
}

}  // namespace plancha::text
