#include "engine/page_cache.h"

#include <algorithm>
#include <ranges>

#include "base/arithmetic.h"

namespace plancha::engine {
namespace {

// How many of a text's last tokens a next turn may rewrite, and still find its windows.
constexpr int kRewrittenTokens = 128;

PrefixTree::Node* tip(const PageTable& table) { return table.path.empty() ? nullptr : table.path.back(); }

}  // namespace

// For a page's worth of tokens, or those that there are. The table's path must reach that page.
PrefixTree::Key PageCache::key_at(const PageTable& table, std::span<const int32_t> tokens, size_t page) {
  const auto rest = tokens.subspan(page * kPageTokens);
  PrefixTree::Key key;
  if (page == 0) {
    key.origin = table.outline.origin;
  } else {
    key.parent = table.path[page - 1]->serial;
  }
  if (rest.size() < kPageTokens) key.owner = table.outline.owner;
  key.tokens.fill(-1);
  std::copy_n(rest.begin(), std::min<size_t>(rest.size(), kPageTokens), key.tokens.begin());
  return key;
}

// The first of a group's pages that a token reads.
int PageCache::first_needed(size_t group, int token) const {
  const int window = groups_[group].window;
  return window == 0 ? 0 : std::max(token - window + 1, 0) / kPageTokens;
}

int PageCache::reuse(PageTable& table, std::span<const int32_t> tokens) {
  return state_pages_ > 0 ? reuse_state(table, tokens) : reuse_pages(table, tokens);
}

int PageCache::reuse_pages(PageTable& table, std::span<const int32_t> tokens) {
  std::vector<int> unbroken(groups_.size());  // the page from which each group lacks none of the path's
  const auto survives = [&](int token) {
    for (size_t group = 0; group < groups_.size(); ++group)
      if (unbroken[group] > first_needed(group, token)) return false;
    return true;
  };
  int whole = 0, usable = 0;
  for (Node* node = nullptr; whole + kPageTokens <= std::ssize(tokens) &&
                             (node = tree_.find(key_at(table, tokens, table.path.size()))) != nullptr;) {
    table.path.push_back(node);
    for (size_t group = 0; group < groups_.size(); ++group)
      if (node->pages[group] < 0) unbroken[group] = int(table.path.size());
    if (survives(whole += kPageTokens)) usable = whole;
  }

  PrefixTree::Key key = key_at(table, tokens, table.path.size());
  key.owner = table.outline.owner;
  if (const auto [node, part] = tree_.nearest(key, int(tokens.size()) - whole);
      part > 0 && survives(whole + part)) {
    take_path(table, whole + part);
    if (take_part(table, *node, part)) return whole + part;
    release(table);
    return reuse_pages(table, tokens.first(whole));
  }
  // Texts part here, as after a system prompt, so the windows are worth keeping once they are made again.
  for (size_t group = 0; usable < whole && group < groups_.size(); ++group)
    if (groups_[group].window > 0)
      for (Node* node : table.path | std::views::drop(first_needed(group, whole))) node->wanted = true;
  table.path.resize(usable / kPageTokens);
  take_path(table, usable);
  return usable;
}

// Holds the path, and those of its pages that are read from a token on.
void PageCache::take_path(PageTable& table, int token) {
  if (!table.path.empty()) ++tip(table)->holders;
  table.position = token;
  table.pages.assign(groups_.size(), std::vector(table.path.size(), -1));
  for (size_t group = 0; group < groups_.size(); ++group)
    for (size_t index = first_needed(group, token); index < table.path.size(); ++index)
      pool_.hold(table.pages[group][index] = table.path[index]->pages[group]);
}

// Adding to the end of a page spoils nothing, so its first taker needs no copy.
bool PageCache::take_part(PageTable& table, const Node& node, int tokens) {
  const std::vector<int> sources = node.pages;
  const bool in_place = node.key->tokens[tokens] == -1 &&
                        std::ranges::all_of(sources, [&](int page) { return pool_.holders(page) == 0; });
  for (const int page : sources) pool_.hold(page);
  if (!in_place && !pool_.provide(groups())) {
    for (const int page : sources) pool_.let_go(page);
    return false;
  }
  for (size_t group = 0; group < groups_.size(); ++group) {
    table.pages[group].push_back(in_place ? sources[group] : pool_.take());
    const int own = table.pages[group].back();
    if (!in_place) table.copies.push_back({sources[group], own});
    pool_.predicted(own) = std::min(pool_.predicted(sources[group]), tokens);
  }
  return true;
}

bool PageCache::share(PageTable& table, std::span<const int32_t> tokens) {
  while (table.path.size() * kPageTokens < tokens.size()) {
    table.path.push_back(tree_.find(key_at(table, tokens, table.path.size())));
    if (tip(table) != nullptr && tip(table)->complete()) continue;
    table.path.clear();
    return false;
  }
  take_path(table, 0);
  return true;
}

bool PageCache::has_next_page(const PageTable& table, std::span<const int32_t> tokens) {
  return table.path.size() < tokens.size() / kPageTokens &&
         tree_.find(key_at(table, tokens, table.path.size())) != nullptr;
}

bool PageCache::extend(PageTable& table, int tokens) {
  const int more = std::max(ceil_div(tokens, kPageTokens) - table.length(), 0);
  const int for_state = table.next_state.empty() ? state_pages_ : 0;
  if (more + for_state == 0) return true;
  if (!pool_.provide(more * groups() + for_state)) return false;
  if (for_state > 0) table.next_state = pool_.take_bundle(for_state);
  table.pages.resize(groups_.size());
  for (std::vector<int>& pages : table.pages)
    for (int i = 0; i < more; ++i) pages.push_back(pool_.take());
  return true;
}

void PageCache::publish(PageTable& table, std::span<const int32_t> tokens, bool last) {
  const size_t count = last ? ceil_div(tokens.size(), kPageTokens) : tokens.size() / kPageTokens;
  for (size_t index = table.path.size(); index < count; ++index) {
    Node& node = tree_.add(key_at(table, tokens, table.path.size()), tip(table), groups_.size());
    tree_.let_go(tip(table));
    table.path.push_back(&node);
    for (size_t group = 0; group < groups_.size(); ++group) {
      int& own = table.pages[group][index];
      const int known = node.pages[group];
      if (known < 0) {
        pool_.place(own, node, group);
      } else if (!last) {  // one page of these tokens is enough
        pool_.hold(known);
        pool_.let_go(std::exchange(own, known));
      }
    }
  }
  if (!table.state.empty()) publish_state(table, tokens, last);
}

// A page that a window has left is spare, unless a later text may go on from near it: from the table's end
// or, if the reply is dropped or made again, from the prompt's.
void PageCache::slide(PageTable& table, int token) {
  for (size_t group = 0; group < table.pages.size(); ++group) {
    for (int index = first_needed(group, table.position); index < first_needed(group, token); ++index)
      pool_.let_go(std::exchange(table.pages[group][index], -1));
    const auto first_kept = [&](int end) { return first_needed(group, end - kRewrittenTokens); };
    const int end = std::min(first_kept(token), int(table.path.size()));
    for (int index = first_kept(table.swept); index < end; ++index) {
      const Node& node = *table.path[index];
      const bool ends_prompt = index >= first_kept(table.outline.prompt_length) &&
                               index * kPageTokens < table.outline.prompt_length;
      if (node.pages[group] >= 0 && !node.wanted && !ends_prompt) pool_.make_spare(node.pages[group]);
    }
  }
  table.swept = table.position = std::max(table.position, token);
}

void PageCache::drop_copies(PageTable& table) {
  for (const PageCopy& copy : table.copies) pool_.let_go(copy.from);
  table.copies.clear();
}

// A sequence goes to and fro between two states, until one is a snapshot and must not be written again.
void PageCache::advance(PageTable& table, int decided) {
  drop_copies(table);
  if (table.next_state.empty()) return;
  if (!table.state.empty() && pool_.placed(table.state.front())) let_go_of_state(table.state);
  std::swap(table.state, table.next_state);
  table.decided = decided;
}

void PageCache::release(PageTable& table) {
  drop_copies(table);
  let_go_of_state(table.next_state);
  let_go_of_state(table.state);
  // Last first, so that a text is evicted from its end.
  for (int index = table.length() - 1; index >= 0; --index) {
    refresh_snapshots(table, index * kPageTokens);
    for (const std::vector<int>& pages : table.pages)
      if (pages[index] >= 0) pool_.let_go(pages[index]);
  }
  tree_.let_go(table.latest);
  tree_.let_go(tip(table));
  table = {std::move(table.outline)};
}

int PageCache::pages_for(int tokens, bool slides) const {
  const int all = ceil_div(tokens, kPageTokens);
  int pages = 0;
  for (const CacheGroup& group : groups_)
    pages += slides && group.window > 0 ? std::min(all, ceil_div(group.window, kPageTokens) + 1) : all;
  return pages;
}

int PageCache::held(const PageTable& table) const {
  auto pages = int(table.state.size() + table.next_state.size());
  for (size_t group = 0; group < table.pages.size(); ++group)
    pages += table.length() - first_needed(group, table.position);
  return pages;
}

int PageCache::held_alone(const PageTable& table) const {
  const auto alone = [&](int page) { return page >= 0 && pool_.holders(page) == 1; };
  return int(std::ranges::count_if(table.pages | std::views::join, alone)) + int(table.next_state.size()) +
         (!table.state.empty() && alone(table.state.front()) ? state_pages_ : 0);
}

int64_t PageCache::room(const PageTable& table) const {
  const int available = pool_.available() - (table.next_state.empty() ? state_pages_ : 0);
  return int64_t(table.length() + available / groups()) * kPageTokens;
}

}  // namespace plancha::engine
