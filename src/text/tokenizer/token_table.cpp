#include "text/tokenizer/token_table.h"

#include <bit>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {

void check_token(int64_t id, std::string_view text) {
  if (id < 0 || id >= kMaxTokens) fail(ErrorKind::kBadFile, "token id {} is not below {}", id, kMaxTokens);
  if (text.size() > kMaxTokenBytes) {
    fail(ErrorKind::kBadFile, "token {} is longer than {} bytes", id, kMaxTokenBytes);
  }
  if (!is_utf8(text)) fail(ErrorKind::kBadFile, "token {} is not valid UTF-8", id);
}

TokenTable::TokenTable(size_t count) {
  if (count > kMaxTokens) fail(ErrorKind::kBadFile, "the vocabulary has more than {} tokens", kMaxTokens);
  slots_.resize(std::bit_ceil(count + count / 2 + 1));
  places_.reserve(count);
}

size_t TokenTable::slot_of(std::string_view text, uint32_t hash) const {
  for (size_t at = hash;; ++at) {
    at &= slots_.size() - 1;
    const Slot& slot = slots_[at];
    if (slot.id == kNoToken || (slot.hash == hash && (*this)[slot.id] == text)) return at;
  }
}

void TokenTable::add(int64_t id, std::string_view text) {
  check_token(id, text);
  if (id >= size()) places_.resize(id + 1);
  if (places_[id].size > 0) fail(ErrorKind::kBadFile, "two tokens have the id {}", id);
  if (text.empty()) return;
  places_[id] = {texts_.size(), text.size()};
  texts_ += text;
  const uint32_t text_hash = hash(text);
  slots_[slot_of(text, text_hash)] = {text_hash, int32_t(id)};
}

}  // namespace plancha::text
