#pragma once

#include <array>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "plan/batch.h"
#include "plan/program.h"

namespace plancha::engine {

/// What divides the cache. It is compared in full, since a hash could be made to collide.
struct Origin {
  std::string salt;
  std::vector<int32_t> source;  // an encoder's keys depend on its whole text
  auto operator<=>(const Origin&) const = default;
};

/// A sequence's pages.
struct PageTable {
  Origin origin;
  uint64_t owner = 0;  // if not 0, parts of pages pass only between tables with the same
  std::vector<int> pages;
  int dropped = 0;     // leading pages that a window has left, which are -1
  int published = 0;   // leading pages that others can find
  uint64_t chain = 0;  // what the next page to be published hangs from; 0 for the origin
  /// Yet to be made, before the sequence's first step. Its source is held until then.
  std::optional<PageCopy> copy;

  int held() const { return int(pages.size()) - dropped; }
};

/// The bookkeeping of a runner's cache: reference counts, and a tree of the prefixes that pages hold.
/// A page that nobody holds stays in the tree until its room is needed.
///
/// Steps run in order, so a page can be published as soon as the step that fills it has been queued, and be
/// given away as soon as the last step that reads it has.
class PageCache {
 public:
  /// `grow` is Runner::grow_cache. The cache grows rather than evict while at most `idle_limit` are idle.
  PageCache(int limit, int idle_limit, std::function<void(int)> grow)
      : limit_(limit), ceiling_(limit), idle_limit_(idle_limit), grow_(std::move(grow)) {}

  /// Starts an empty table with the longest known prefix of `tokens`.
  /// Returns its length. The table's last page is then its own to write to.
  int reuse(PageTable& table, std::span<const int32_t> tokens);
  /// The same, but all or nothing, and for reading only.
  bool share(PageTable& table, std::span<const int32_t> tokens);
  /// Whether the tree has the whole page of `tokens` that follows those which the table has published.
  bool has_next_page(const PageTable& table, std::span<const int32_t> tokens) const;
  /// Gives a table pages for this many tokens, or none if there are too few.
  bool extend(PageTable& table, int tokens);
  /// Puts in the tree the pages that `tokens` fill and, if they are the table's `last`, the rest too.
  void publish(PageTable& table, std::span<const int32_t> tokens, bool last);
  /// Takes the table's copy, for a step that is about to be queued.
  std::optional<PageCopy> take_copy(PageTable& table);
  /// Lets go of the pages that lie wholly before a token.
  void drop_before(PageTable& table, int token);
  void release(PageTable& table);

  /// Rises with each page that is published.
  int64_t mark() const { return int64_t(serials_); }
  /// Takes out of the tree the idle pages that were published after a mark.
  void forget(int64_t mark = 0);
  /// Returns the limit that was in force.
  int set_idle_limit(int pages) { return std::exchange(idle_limit_, pages); }

  /// What releasing the table would make available.
  int held_alone(const PageTable& table) const;
  int allocated() const { return int(pages_.size()); }
  int idle() const { return int(idle_.size()); }
  int in_use() const { return allocated() - idle() - int(free_.size()); }
  int available() const { return ceiling_ - in_use(); }

 private:
  struct Key {
    uint64_t parent;
    Origin origin;                            // if it has no parent
    uint64_t owner = 0;                       // if it is not full
    std::array<int32_t, kPageTokens> tokens;  // padded with -1
    auto operator<=>(const Key&) const = default;
  };
  struct Node {
    int page;
    uint64_t serial;  // never used twice, so the children of an evicted page cannot be reached
  };
  using Tree = std::map<Key, Node>;
  struct Page {
    int holders = 0;
    std::optional<Tree::iterator> node;
    std::list<int>::iterator idle;  // if it has a node and no holder
  };

  static Key key_of(const PageTable& table, std::span<const int32_t> tokens);
  bool follow(PageTable& table, const Key& key);
  void grow(int least);
  void evict(int page);
  void hold(int page);
  void let_go(int page);

  int limit_;
  int ceiling_;  // lower than the limit after the device has refused to grow
  int idle_limit_;
  std::function<void(int)> grow_;
  std::vector<Page> pages_;
  std::vector<int> free_;
  std::list<int> idle_;  // longest idle first
  Tree tree_;
  uint64_t serials_ = 0;
};

}  // namespace plancha::engine
