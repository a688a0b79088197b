// A recurrent model's state cannot be cut back as keys can, so a text is reused only from where a state was
// kept. Such a snapshot is no copy: it is a state that a step has written and that no later one overwrites.
#include <algorithm>
#include <bit>
#include <ranges>

#include "engine/page_cache.h"

namespace plancha::engine {
namespace {

// A long prompt has a snapshot at least this far apart, and at most this many.
constexpr int kLeastInterval = 4096, kMostIntervals = 4;
// Tokens that are worth one more step and snapshot, where a text has been seen to part from another.
constexpr int kLeastMissed = 256;

int whole_pages(int tokens) { return tokens - tokens % kPageTokens; }

// Adds the cache's own marks to the caller's. `parted` is where the text has left the tree, or 0.
void complete_marks(Outline& outline, int parted) {
  std::vector<int>& marks = outline.marks;
  const int prompt = outline.prompt_length;
  const int interval = std::max(kLeastInterval, int(std::bit_ceil(unsigned(prompt / kMostIntervals))));
  for (int mark = interval; mark < prompt; mark += interval) marks.push_back(mark);
  marks.push_back(parted);
  if (outline.owner != 0) {
    if (std::ranges::none_of(marks, [&](int mark) { return mark >= prompt - kPageTokens; }))
      marks.push_back(prompt - 1);
    std::ranges::transform(marks, marks.begin(), whole_pages);
  }
  std::erase_if(marks, [&](int mark) { return mark < kPageTokens || mark > outline.given; });
  std::ranges::sort(marks);
  marks.erase(std::ranges::unique(marks).begin(), marks.end());
}

}  // namespace

// The longest prefix that has both a snapshot and its pages.
int PageCache::reuse_state(PageTable& table, std::span<const int32_t> tokens) {
  int known = 0, length = 0;
  for (int most = int(tokens.size()); most > 0;) {
    for (Node* node = nullptr; std::ssize(table.path) < most / kPageTokens &&
                               (node = tree_.find(key_at(table, tokens, table.path.size()))) != nullptr;)
      table.path.push_back(node);
    known = std::max(known, int(table.path.size()) * kPageTokens);
    const auto [node, served] = find_snapshot(table, tokens.first(most));
    table.path.clear();
    if (node == nullptr) break;
    const int first = node->pages.front();
    pool_.hold(first);  // or a copy of the last page could evict it
    most = reuse_pages(table, tokens.first(served));
    table.state = pool_.bundle(first);
    table.decided = node->snapshot.decided;
    node->spare = node->snapshot.passing;
    if (most == served) {
      length = served;
      break;
    }
    release(table);
  }

  complete_marks(table.outline, known - length >= kLeastMissed ? known : 0);
  for (const int mark : table.outline.marks) {
    Node* node = mark <= length ? find_snapshot(table, tokens.first(mark)).first : nullptr;
    if (node == nullptr) continue;
    ++node->holders;
    node->spare = node->snapshot.passing = false;
    table.snapshots.push_back(node);
  }
  return length;
}

// The last snapshot within these tokens along the table's path, and how many of them it serves.
std::pair<PrefixTree::Node*, int> PageCache::find_snapshot(const PageTable& table,
                                                           std::span<const int32_t> tokens) {
  const int most = std::min(int(tokens.size()), int(table.path.size() + 1) * kPageTokens);
  for (int length = most; length > 0; --length) {
    const int page = (length - 1) / kPageTokens;
    PrefixTree::Key key = key_at(table, tokens.first(length), page);
    if ((length == most || length % kPageTokens == 0) && !tree_.has_snapshots(key)) {
      length = page * kPageTokens + 1;
      continue;
    }
    key.snapshot = true;
    for (const uint64_t owner : {table.outline.owner, key.owner}) {
      key.owner = owner;
      if (Node* node = tree_.find(key); node != nullptr && node->complete()) {
        const auto rest = tokens.subspan(length);
        return {node, length + int(std::ranges::mismatch(rest, node->snapshot.more).in1 - rest.begin())};
      }
    }
  }
  return {nullptr, 0};
}

// The step that ends a prompt leaves its last rows undecided, so it serves the marks among them too.
int PageCache::snapshot_end(const PageTable& table, int start, int end) const {
  if (state_pages_ == 0) return end;
  const Outline& outline = table.outline;
  const auto mark = std::ranges::upper_bound(outline.marks, start);
  if (mark == outline.marks.end() || (end == outline.given && *mark >= end - kMaxStateGuesses)) return end;
  return std::min(end, *mark);
}

// The state serves the lengths from table.decided to all of `tokens`.
void PageCache::publish_state(PageTable& table, std::span<const int32_t> tokens, bool last) {
  const Outline& outline = table.outline;
  const auto known = int(tokens.size());
  if (known < table.decided || pool_.placed(table.state.front())) return;
  // With an owner, other tables see only snapshots at the ends of pages.
  const int page_end = whole_pages(known);
  const bool private_parts = outline.owner != 0;

  if (const auto mark = std::ranges::lower_bound(outline.marks, table.decided);
      mark != outline.marks.end() && *mark <= known) {
    table.snapshots.push_back(
        &add_snapshot(table, private_parts ? tokens.first(*mark) : tokens, true, false));
  } else if (private_parts && page_end >= table.decided && page_end >= outline.given) {
    Node& node = add_snapshot(table, tokens.first(page_end), true, true);
    if (table.latest != nullptr && table.latest != &node && table.latest->snapshot.passing)
      make_spare(*table.latest);
    tree_.let_go(std::exchange(table.latest, &node));
  } else if (table.decided <= outline.given && outline.given <= known) {
    // A prompt may come again. A reply that is carried on, or a text that grows by one token, will not.
    const bool passing = outline.given > outline.prompt_length || table.decided == outline.given;
    table.snapshots.push_back(&add_snapshot(table, tokens, !private_parts, passing));
  } else if (last) {
    tree_.let_go(&add_snapshot(table, tokens, !private_parts, true));
  }
}

// Returns it held. One that is `shared` and has an owner serves only the length of `tokens`.
PrefixTree::Node& PageCache::add_snapshot(PageTable& table, std::span<const int32_t> tokens, bool shared,
                                          bool passing) {
  const Outline& outline = table.outline;
  const int length = shared && outline.owner != 0 ? int(tokens.size()) : table.decided;
  const auto add = [&](PrefixTree::Key key, size_t page, size_t groups) -> Node& {
    return tree_.add(std::move(key), page == 0 ? nullptr : table.path[page - 1], groups);
  };
  // Others need the keys of its last tokens too, though their page is not full.
  if (const size_t page = table.path.size(); tokens.size() > page * kPageTokens) {
    Node& part = add(key_at(table, tokens, page), page, groups_.size());
    for (size_t group = 0; group < groups_.size(); ++group)
      if (part.pages[group] < 0) pool_.place(table.pages[group][page], part, group);
    tree_.let_go(&part);
  }

  const size_t page = (length - 1) / kPageTokens;
  PrefixTree::Key key = key_at(table, tokens.first(length), page);
  key.snapshot = true;
  key.owner = shared ? 0 : outline.owner;
  Node& node = add(std::move(key), page, 1);
  if (node.complete()) {
    node.snapshot.passing &= passing;
  } else {
    node.snapshot = {length, table.decided, {tokens.begin() + length, tokens.end()}, passing};
    pool_.place(table.state.front(), node, 0);
  }
  // Few requests have a second job, which alone could use one that is not shared.
  node.spare = !shared && outline.given == outline.prompt_length;
  return node;
}

void PageCache::make_spare(Node& snapshot) {
  snapshot.spare = true;
  if (snapshot.complete()) pool_.make_spare(snapshot.pages.front());
}

void PageCache::let_go_of_state(std::vector<int>& state) {
  if (!state.empty()) pool_.let_go(state.front());
  state.clear();
}

// Lets go of those past a length, each as if it had just been used.
void PageCache::refresh_snapshots(PageTable& table, int from) {
  for (; !table.snapshots.empty() && table.snapshots.back()->snapshot.length > from;
       table.snapshots.pop_back()) {
    Node* node = table.snapshots.back();
    if (node->complete()) {
      pool_.hold(node->pages.front());
      pool_.let_go(node->pages.front());
    }
    tree_.let_go(node);
  }
}

}  // namespace plancha::engine
