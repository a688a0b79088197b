#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "base/arithmetic.h"

namespace plancha::gpu {

/// Places the pieces of several loads in blocks of memory that they use in turn.
class Berths {
 public:
  struct Berth {
    size_t block = 0;
    int64_t offset = 0;
  };

  explicit Berths(int64_t largest_block) : largest_block_(largest_block) {}

  Berth take(int load, int64_t bytes) {
    Berth& next = next_[load];
    if (next.offset > 0 && next.offset + bytes > largest_block_) next = {next.block + 1};
    const Berth taken = next;
    blocks_.resize(std::max(blocks_.size(), taken.block + 1));
    blocks_[taken.block] = std::max(blocks_[taken.block], taken.offset + bytes);
    next.offset += round_up(bytes, 256);
    return taken;
  }
  /// The bytes of each.
  const std::vector<int64_t>& blocks() const { return blocks_; }

 private:
  int64_t largest_block_;
  std::map<int, Berth> next_;  // by load
  std::vector<int64_t> blocks_;
};

}  // namespace plancha::gpu
