#pragma once

#include "plancha/types.h"

namespace plancha::media {

/// Where in a window each token is heard, from the heads of Whisper's cross-attention that follow the speech.
/// `queries` has a row a token and `keys` one a position, each with those heads side by side. Only the first
/// `heard` positions have sound. Returns a position a token, and they never fall.
std::vector<int> align_tokens(const Matrix& queries, const Matrix& keys, int heads, int heard,
                              int filter_width);

}  // namespace plancha::media
