#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "text/tokenizer/token_table.h"

// A tokenizer as plain data, which each kind of file is read into.
namespace plancha::text {

/// A token that is cut out of the text before the model sees it.
struct AddedToken {
  std::string text;
  int32_t id = kNoToken;
  bool special = false;
  bool normalized = false;  // looked for after the normalisers, not before
  bool single_word = false;
  bool strip_left = false, strip_right = false;  // takes the spaces beside it
};

struct Merge {
  int32_t left, right, merged;
  int32_t rank;  // the lowest is made first
};

/// A part of an encoding: a special token, or one of the texts.
struct LayoutPart {
  static constexpr int32_t kFirstText = -1, kSecondText = -2;
  int32_t token;
  int32_t type_id = 0;
};

/// How the model turns a word into tokens.
struct ModelDescription {
  enum class Kind { kBpe, kWordPiece, kUnigram };

  Kind kind = Kind::kBpe;
  TokenTable tokens;
  int32_t unknown = kNoToken;
  bool fuse_unknown = false;
  bool byte_fallback = false;  // an unknown character becomes tokens such as <0x0A>
  std::vector<Merge> merges;
  bool ignore_merges = false;  // BPE: a word that is a token is not merged up from characters
  std::vector<double> scores;  // for each token; Unigram's are log-probabilities
  std::string continuation = "##";
  int max_word_characters = 100;

  /// Appends a merge of two tokens, or of "left right".
  void add_merge(std::string_view left, std::string_view right);
  void add_merge(std::string_view line);
  /// As SentencePiece joins whichever two neighbours make the token with the highest score.
  void derive_merges(const std::function<bool(int32_t id)>& can_be_made);
};

/// Normalisers, pre-tokenizers or decoders, each as tokenizer.json writes it.
using Steps = std::vector<Config>;
/// From a JSON list.
Steps parse_steps(std::string_view list);
/// Null if there is none.
const Config* find_step(const Steps& steps, std::string_view type);

struct Description {
  std::string file;  // for messages
  ModelDescription model;
  std::vector<AddedToken> added;
  Steps normalizers, pre_tokenizers, decoders;
  std::string charsmap;  // of the Precompiled normaliser
  std::vector<LayoutPart> single{{LayoutPart::kFirstText}};
  std::vector<LayoutPart> pair{{LayoutPart::kFirstText}, {LayoutPart::kSecondText, 1}};
  bool truncate_left = false, clean_up_spaces = false;
  std::map<std::string, std::string> special_tokens, chat_templates;
  std::vector<int32_t> turn_ends;
  std::optional<int> max_length;

  /// `open` text `close`, and a pair's second text after `between`, with its type id. Each may be kNoToken.
  void enclose(int32_t open, int32_t close, int32_t between, int32_t second_type);
};

/// Steps that several kinds of file imply.
Steps byte_level_decoder();
Steps byte_fallback_decoder(bool strip_first_space);
void use_bert_steps(Description& description, bool lowercase, bool strip_accents, bool space_chinese);
void use_unigram_steps(Description& description, bool add_prefix_space);
/// Marks spaces, and puts one before the text as `scheme` says, but cuts no words.
Steps metaspace_steps(std::string_view scheme);
constexpr std::string_view kMarkSpacesStep =
    R"({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})";

bool has_hub_tokenizer(const Checkpoint& checkpoint);
Description read_hub_tokenizer(const Checkpoint& checkpoint);
Description read_gguf_tokenizer(const GgufVocabulary& vocabulary);
GgufVocabulary write_gguf_tokenizer(const Description& description);

/// Runs `read`, and starts the message of any Error with the file's name, unless it has it.
void naming_file(const std::string& file, const std::function<void()>& read);

}  // namespace plancha::text
