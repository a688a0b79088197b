#include "text/tokenizer/trie.h"

#include <algorithm>

namespace plancha::text {

// A radix sort, a level at a time: the entries below each node are sorted by their next byte, and each run
// of one byte becomes a child.
Trie::Trie(std::vector<Entry> entries) : labels_{0} {
  // An entry's next byte plus one, or 0 at its end, above its index.
  std::vector<uint64_t> order;
  for (size_t index = 0; index < entries.size(); ++index) {
    if (!entries[index].key.empty()) order.push_back(index);
  }
  std::vector<std::span<uint64_t>> level{order}, next_level;
  for (size_t depth = 0; !level.empty(); ++depth, level.swap(next_level), next_level.clear()) {
    for (const std::span<uint64_t> below : level) {
      nodes_.push_back({Node(labels_.size()), uint32_t(values_.size())});
      for (uint64_t& item : below) {
        const std::string_view key = entries[uint32_t(item)].key;
        item = uint32_t(item) | (depth < key.size() ? uint64_t(uint8_t(key[depth]) + 1) << 32 : 0);
      }
      if (below.size() > 1) std::sort(below.begin(), below.end());
      for (size_t begin = 0, end = 0; begin < below.size(); begin = end) {
        const uint64_t next = below[begin] >> 32;
        for (; end < below.size() && below[end] >> 32 == next; ++end) {
          if (next == 0) values_.push_back(entries[below[end]].value);
        }
        if (next == 0) continue;
        labels_.push_back(uint8_t(next - 1));
        next_level.push_back(below.subspan(begin, end - begin));
      }
    }
  }
  nodes_.push_back({Node(labels_.size()), uint32_t(values_.size())});
}

}  // namespace plancha::text
