#pragma once

#include "text/tokenizer/description.h"

namespace plancha::text {

/// What a SentencePiece .model file holds, with the format's defaults.
struct SentencePieceModel {
  using Type = GgufVocabulary::Type;  // GGUF took its numbers from here
  struct Piece {
    std::string text;
    float score = 0;
    Type type = Type::kNormal;
  };

  std::vector<Piece> pieces;
  ModelDescription::Kind kind = ModelDescription::Kind::kUnigram;
  bool byte_fallback = false;
  int32_t bos = 1, eos = 2;  // negative for none
  std::string charsmap;
  bool add_dummy_prefix = true, remove_extra_whitespaces = true, escape_whitespaces = true;
};

SentencePieceModel parse_sentence_piece(std::string_view bytes);

/// Steps that encode as SentencePiece does. `legacy`: the text after a special token gains a space too.
void use_sentence_piece(const SentencePieceModel& source, bool legacy, Description& description);

}  // namespace plancha::text
