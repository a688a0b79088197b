#include "text/stream_decoder.h"

#include <utility>

#include "text/tokenizer/steps.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {

std::string StreamDecoder::push(int32_t token) {
  bytes_ += tokenizer_->token_bytes(token, !started_);
  started_ = started_ || !tokenizer_->token_bytes(token).empty();
  return release(false);
}

std::string StreamDecoder::finish() { return release(true); }

std::string StreamDecoder::release(bool last) {
  std::string_view rest = bytes_;
  while (!rest.empty()) {
    const size_t size = valid_lead(rest);
    const bool whole = size == character_size(rest[0]);
    if (!whole && size == rest.size() && !last) break;
    text_ += whole ? rest.substr(0, size) : "\uFFFD";
    rest.remove_prefix(std::max<size_t>(size, 1));
  }
  bytes_.erase(0, bytes_.size() - rest.size());
  if (!tokenizer_->cleans_up_spaces()) return std::exchange(text_, {});
  // With no space in the last three bytes, no rule can span this place.
  const bool settled = text_.find(' ', text_.size() - std::min<size_t>(text_.size(), 3)) == std::string::npos;
  return settled || last ? clean_up_spaces(std::exchange(text_, {})) : "";
}

}  // namespace plancha::text
