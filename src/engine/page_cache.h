#pragma once

#include <span>

#include "engine/page_pool.h"
#include "plan/batch.h"

namespace plancha::engine {

/// A sequence's pages.
struct PageTable {
  Origin origin;
  uint64_t owner = 0;  // if not 0, parts of pages pass only between tables with the same
  int prompt_length = 0;

  std::vector<std::vector<int>> pages;  // as in Span; empty until it has any
  std::vector<PrefixTree::Node*> path;  // of the leading pages that others can find; the last is held
  int position = 0;                     // it has no page that windows have left by this token
  int swept = 0;                        // and up to this one, those pages have been made spare
  /// Yet to be made, before the sequence's first step. Their sources are held until then.
  std::vector<PageCopy> copies;

  int length() const { return pages.empty() ? 0 : int(pages.front().size()); }  // in pages
};

/// The bookkeeping of a runner's cache: which pages each sequence has in each group, and which it can take
/// over from earlier ones. What a group needs in order to go on from a token is all in first_needed().
///
/// Steps run in order, so a page can be published as soon as the step that fills it has been queued, and be
/// given away as soon as the last step that reads it has.
class PageCache {
 public:
  PageCache(std::vector<CacheGroup> groups, PoolLimits limits, std::function<void(int)> grow)
      : groups_(std::move(groups)), pool_(tree_, limits, std::move(grow)) {}
  PageCache(PageCache&&) = delete;

  /// Starts an empty table with the longest prefix of `tokens` that every group can go on from.
  /// Returns its length. The table's last pages are then its own to write to.
  int reuse(PageTable& table, std::span<const int32_t> tokens);
  /// The same, but all or nothing, and for reading only.
  bool share(PageTable& table, std::span<const int32_t> tokens);
  /// Whether the tree has the whole page of `tokens` that follows those which the table has published.
  bool has_next_page(const PageTable& table, std::span<const int32_t> tokens);
  /// Gives a table pages for this many tokens, or none if there are too few.
  bool extend(PageTable& table, int tokens);
  /// Puts in the tree the pages that `tokens` fill and, if they are the table's `last`, the rest too.
  void publish(PageTable& table, std::span<const int32_t> tokens, bool last);
  /// Lets go of the pages that no token from this one on will read. The table cannot be rolled back past it.
  void slide(PageTable& table, int token);
  /// Takes the table's copies, for a step that is about to be queued.
  std::vector<PageCopy> take_copies(PageTable& table);
  void release(PageTable& table);

  int groups() const { return int(groups_.size()); }
  /// What a table of this length needs at once: all its pages, or if it `slides`, those of its windows.
  int pages_for(int tokens, bool slides) const;
  int held(const PageTable& table) const;
  /// What releasing the table would make available.
  int held_alone(const PageTable& table) const;
  /// The tokens that it could be extended to.
  int64_t room(const PageTable& table) const;
  PagePool& pool() { return pool_; }
  const PrefixTree& tree() const { return tree_; }

 private:
  int first_needed(size_t group, int token) const;
  void take_path(PageTable& table, int token);
  bool take_part(PageTable& table, const PrefixTree::Node& node, int tokens);

  std::vector<CacheGroup> groups_;
  PrefixTree tree_;
  PagePool pool_;
};

}  // namespace plancha::engine
