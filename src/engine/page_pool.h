#pragma once

#include <algorithm>
#include <functional>
#include <list>
#include <utility>

#include "engine/prefix_tree.h"

namespace plancha::engine {

struct PoolLimits {
  int pages;
  int idle;   // the pool grows rather than evict while at most this many are idle
  int small;  // and for the sake of spare pages, only while it has fewer than this
};

/// The pages of a runner's cache, which all groups draw on. One that nobody holds is idle: it stays in its
/// node of the tree until its room is needed.
class PagePool {
 public:
  /// `grow` is Runner::grow_cache.
  PagePool(PrefixTree& tree, PoolLimits limits, std::function<void(int)> grow)
      : tree_(tree), limits_(limits), ceiling_(limits.pages), grow_(std::move(grow)) {}

  /// Whether take() can be called this many times.
  bool provide(int count);
  int take();
  /// Pages that are held, placed and evicted together, by naming the first.
  const std::vector<int>& take_bundle(int count);
  const std::vector<int>& bundle(int page) const { return pages_[page].bundle; }
  void hold(int page);
  void let_go(int page);
  /// Puts a held page in a node, and out of any other.
  void place(int page, PrefixTree::Node& node, size_t group);
  /// Makes a page, if it is idle, one of those that go first.
  void make_spare(int page);

  /// After the device has been given memory back.
  void lift_ceiling() { ceiling_ = limits_.pages; }

  /// Rises with each page that is placed.
  int64_t mark() const { return placings_; }
  /// Evicts the idle pages that were placed after a mark.
  void forget(int64_t mark = 0);
  /// Returns the limit that was in force.
  int set_idle_limit(int pages) { return std::exchange(limits_.idle, pages); }
  void raise_idle_limit(int pages) { limits_.idle = std::max(limits_.idle, pages); }

  /// How many of a page's first tokens have keys in the prediction layer too.
  int& predicted(int page) { return pages_[page].predicted; }
  bool placed(int page) const { return pages_[page].node != nullptr; }
  int holders(int page) const { return pages_[page].holders; }
  int allocated() const { return int(pages_.size()); }
  int idle() const { return kept_.pages + spare_.pages; }
  int in_use() const { return allocated() - idle() - int(free_.size()); }
  int available() const { return ceiling_ - in_use(); }

 private:
  struct Queue {
    std::list<int> entries;  // longest idle first
    int pages = 0;           // with the rest of their bundles
  };
  struct Page {
    int holders = 0, predicted = 0;
    PrefixTree::Node* node = nullptr;
    size_t group = 0;
    int64_t placed = 0;
    Queue* queue = nullptr;  // if it is idle
    std::list<int>::iterator entry;
    std::vector<int> bundle;  // if it is the first of one
  };

  void grow(int least);
  void evict(int page);
  void displace(Page& page);
  void set_free(int page);
  void move_to(int page, Queue* queue);

  PrefixTree& tree_;
  PoolLimits limits_;
  int ceiling_;  // lower than the limit after the device has refused to grow
  std::function<void(int)> grow_;
  std::vector<Page> pages_;
  std::vector<int> free_;
  Queue kept_, spare_;
  int64_t placings_ = 0;
};

}  // namespace plancha::engine
