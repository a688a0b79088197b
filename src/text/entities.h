#pragma once

#include "plancha/encoders.h"
#include "text/tokenizer.h"

namespace plancha::text {

/// The special tokens that the tokenizer puts before a text, and those after it.
std::pair<Tokens, Tokens> added_around(const Tokenizer& tokenizer);

/// Joins the tokens of one tag, as transformers' "simple" aggregation does. `tokens` are the text's, special
/// ones included, and `scores` has a probability for each token and label.
std::vector<Entity> find_entities(const Tokenizer& tokenizer, std::string_view text, const Tokens& tokens,
                                  const Matrix& scores, const std::vector<std::string>& labels);

}  // namespace plancha::text
