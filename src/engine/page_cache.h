#pragma once

#include <span>

#include "engine/page_pool.h"
#include "plan/batch.h"

namespace plancha::engine {

/// What the cache is told of a sequence's text, besides its tokens.
struct Outline {
  Origin origin;
  uint64_t owner = 0;  // if not 0, parts of pages pass only between tables with the same
  int prompt_length = 0;
  // For a recurrent model's snapshots:
  int given = 0;           // tokens that it began with; more than the prompt if it carries on a reply
  std::vector<int> marks;  // lengths at which later texts are likely to part from it
};

/// A sequence's pages.
struct PageTable {
  Outline outline;

  std::vector<std::vector<int>> pages;  // as in Span; empty until it has any
  std::vector<PrefixTree::Node*> path;  // of the leading pages that others can find; the last is held
  int position = 0;                     // it has no page that windows have left by this token
  int swept = 0;                        // and up to this one, those pages have been made spare
  /// Yet to be made, before the sequence's first step. Their sources are held until then.
  std::vector<PageCopy> copies;

  /// A recurrent model's state, and the pages that the next step writes it to. Each is a bundle, or empty.
  std::vector<int> state, next_state;
  int decided = 0;  // tokens that `state` has taken in; it holds any further ones undecided
  std::vector<PrefixTree::Node*> snapshots;  // at its marks, by length; held
  PrefixTree::Node* latest = nullptr;        // the snapshot at its reply's last whole page; held

  int length() const { return pages.empty() ? 0 : int(pages.front().size()); }  // in pages
};

/// The bookkeeping of a runner's cache: which pages each sequence has in each group, and which it can take
/// over from earlier ones. What a group needs in order to go on from a token is all in first_needed().
///
/// Steps run in order, so a page can be published as soon as the step that fills it has been queued, and be
/// given away as soon as the last step that reads it has.
class PageCache {
 public:
  PageCache(std::vector<CacheGroup> groups, PoolLimits limits, std::function<void(int)> grow,
            int state_pages = 0)
      : groups_(std::move(groups)), state_pages_(state_pages), pool_(tree_, limits, std::move(grow)) {}
  PageCache(PageCache&&) = delete;

  /// Starts an empty table with the longest prefix of `tokens` that every group, and the state, can go on
  /// from. Returns its length. The table's last pages are then its own to write to.
  int reuse(PageTable& table, std::span<const int32_t> tokens);
  /// The same, but all or nothing, and for reading only.
  bool share(PageTable& table, std::span<const int32_t> tokens);
  /// Whether the tree has the whole page of `tokens` that follows those which the table has published.
  bool has_next_page(const PageTable& table, std::span<const int32_t> tokens);
  /// Gives a table pages for this many tokens and for its next state, or none if there are too few.
  bool extend(PageTable& table, int tokens);
  /// Puts in the tree the pages that `tokens` fill and, if they are the table's `last`, the rest too. The
  /// state becomes a snapshot if a later text is likely to want it.
  void publish(PageTable& table, std::span<const int32_t> tokens, bool last);
  /// Lets go of the pages that no token from this one on will read. The table cannot be rolled back past it.
  void slide(PageTable& table, int token);
  /// Where a step from `start` to `end` should stop instead, so that its state can be a snapshot.
  int snapshot_end(const PageTable& table, int start, int end) const;
  /// The table's step is sure to run: its copies are made, and its next state has decided this many tokens.
  void advance(PageTable& table, int decided);
  void release(PageTable& table);

  int groups() const { return int(groups_.size()); }
  /// Of one state; a sequence needs two.
  int state_pages() const { return state_pages_; }
  /// What this many tokens need at once: all their pages or, if the table `slides`, those of its windows.
  int pages_for(int tokens, bool slides) const;
  int held(const PageTable& table) const;
  /// What releasing the table would make available.
  int held_alone(const PageTable& table) const;
  /// The tokens that it could be extended to.
  int64_t room(const PageTable& table) const;
  PagePool& pool() { return pool_; }
  const PrefixTree& tree() const { return tree_; }

 private:
  using Node = PrefixTree::Node;

  static PrefixTree::Key key_at(const PageTable& table, std::span<const int32_t> tokens, size_t page);
  int first_needed(size_t group, int token) const;
  int reuse_pages(PageTable& table, std::span<const int32_t> tokens);
  void take_path(PageTable& table, int token);
  bool take_part(PageTable& table, const Node& node, int tokens);
  void drop_copies(PageTable& table);

  // snapshots.cpp
  int reuse_state(PageTable& table, std::span<const int32_t> tokens);
  std::pair<Node*, int> find_snapshot(const PageTable& table, std::span<const int32_t> tokens);
  void publish_state(PageTable& table, std::span<const int32_t> tokens, bool last);
  Node& add_snapshot(PageTable& table, std::span<const int32_t> tokens, bool shared, bool passing);
  void make_spare(Node& snapshot);
  void let_go_of_state(std::vector<int>& state);
  void refresh_snapshots(PageTable& table, int from);

  std::vector<CacheGroup> groups_;
  int state_pages_;
  PrefixTree tree_;
  PagePool pool_;
};

}  // namespace plancha::engine
