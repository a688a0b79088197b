#pragma once

#include "text/tokenizer/description.h"

// GGUF's own keys only name a tokenizer's steps, and leave out how added tokens and pairs are treated. An
// export records what they would lose under a key of ours, in the words of a tokenizer.json that has no
// vocabulary.
namespace plancha::text {

/// The settings in which `exact` differs from `implied`, as JSON. Empty if there are none.
std::string write_record(const Description& exact, const Description& implied);
void read_record(const Config& record, Description& description);

}  // namespace plancha::text
