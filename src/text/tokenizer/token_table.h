#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace plancha::text {

constexpr int32_t kNoToken = -1;
constexpr int64_t kMaxTokens = 1 << 21;
/// Bounds the work at each place in a text.
constexpr size_t kMaxTokenBytes = 4096;

/// Throws unless a token from a file is UTF-8 and within the limits.
void check_token(int64_t id, std::string_view text);

/// A vocabulary, by id and by text, in a few flat arrays so that it loads quickly.
class TokenTable {
 public:
  /// For at most `count` tokens.
  explicit TokenTable(size_t count);
  TokenTable() : TokenTable(0) {}

  /// Of two tokens with one text, the later is found.
  void add(int64_t id, std::string_view text);

  /// kNoToken if there is none.
  int32_t find(std::string_view text) const { return slots_[slot_of(text, hash(text))].id; }
  /// Empty if no token has this id.
  std::string_view operator[](int32_t id) const {
    if (id < 0 || id >= size()) return {};
    return {texts_.data() + places_[id].offset, places_[id].size};
  }
  int32_t size() const { return int32_t(places_.size()); }

 private:
  struct Place {
    size_t offset : 48 = 0, size : 16 = 0;
  };
  struct Slot {
    uint32_t hash = 0;
    int32_t id = kNoToken;
  };

  static uint32_t hash(std::string_view text) { return uint32_t(std::hash<std::string_view>()(text)); }
  size_t slot_of(std::string_view text, uint32_t hash) const;

  std::string texts_;
  std::vector<Place> places_;
  std::vector<Slot> slots_;  // open addressing; the count is a power of two
};

}  // namespace plancha::text
