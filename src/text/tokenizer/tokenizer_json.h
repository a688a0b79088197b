#pragma once

#include "text/tokenizer/description.h"

// The files that hold a vocabulary.
namespace plancha::text {

/// Added tokens keep the ids that the file gives them.
void read_tokenizer_json(std::string_view text, Description& description);
/// The parts of a tokenizer.json other than its model. Those that it lacks stay as they are.
void read_tokenizer_settings(const Config& settings, Description& description);
/// Mistral's own file.
void read_tekken_json(std::string_view text, Description& description);
void read_vocab_json(std::string_view text, ModelDescription& model);
/// {"content": ..., "lstrip": ...}, or the text alone. `special` is the default for that key.
AddedToken read_added_token(const Config& token, bool special);

}  // namespace plancha::text
