#include "engine/page_cache.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "plancha/error.h"

namespace plancha::engine {

// The next page's worth of tokens after those that the table has published.
PageCache::Key PageCache::key_of(const PageTable& table, std::span<const int32_t> tokens) {
  const auto rest = tokens.subspan(size_t(table.published) * kPageTokens);
  Key key{table.chain};
  if (table.chain == 0) key.origin = table.origin;
  if (rest.size() < kPageTokens) key.owner = table.owner;
  key.tokens.fill(-1);
  std::copy_n(rest.begin(), std::min<size_t>(rest.size(), kPageTokens), key.tokens.begin());
  return key;
}

bool PageCache::follow(PageTable& table, const Key& key) {
  const auto found = tree_.find(key);
  if (found == tree_.end()) return false;
  hold(found->second.page);
  table.pages.push_back(found->second.page);
  table.chain = found->second.serial;
  ++table.published;
  return true;
}

int PageCache::reuse(PageTable& table, std::span<const int32_t> tokens) {
  while (table.published < int(tokens.size()) / kPageTokens && follow(table, key_of(table, tokens))) {
  }
  const int whole = table.published * kPageTokens;

  // In sorted order, the page with the longest common start is one of the key's two neighbours.
  Key key = key_of(table, tokens);
  key.owner = table.owner;
  const auto common = [&](Tree::iterator node) {
    if (node == tree_.end() || node->first.parent != key.parent || node->first.origin != key.origin ||
        node->first.owner != key.owner)
      return 0;
    const auto length = std::ranges::mismatch(key.tokens, node->first.tokens).in1 - key.tokens.begin();
    return int(std::min(length, std::ssize(tokens) - whole));
  };
  auto best = tree_.lower_bound(key);
  if (best != tree_.begin() && common(std::prev(best)) > common(best)) --best;
  const int length = common(best);
  if (length == 0) return whole;

  // Adding to the end of a page spoils nothing, so its first taker needs no copy.
  const int page = best->second.page;
  const bool in_place = pages_[page].holders == 0 && best->first.tokens[length] == -1;
  hold(page);
  if (in_place) {
    table.pages.push_back(page);
  } else if (extend(table, whole + length)) {
    table.copy = {page, table.pages.back()};
  } else {
    let_go(page);
    return whole;
  }
  return whole + length;
}

bool PageCache::share(PageTable& table, std::span<const int32_t> tokens) {
  PageTable found = table;
  while (found.published < ceil_div(int(tokens.size()), kPageTokens)) {
    if (follow(found, key_of(found, tokens))) continue;
    release(found);
    return false;
  }
  table = std::move(found);
  return true;
}

bool PageCache::has_next_page(const PageTable& table, std::span<const int32_t> tokens) const {
  return table.published < int(tokens.size()) / kPageTokens && tree_.contains(key_of(table, tokens));
}

bool PageCache::extend(PageTable& table, int tokens) {
  const int needed = ceil_div(tokens, kPageTokens) - int(table.pages.size());
  if (needed <= 0) return true;
  if (in_use() == 0) ceiling_ = limit_;
  const int spare = int(free_.size()) + std::max(idle() - idle_limit_, 0);
  if (needed > spare) grow(needed - spare);
  if (needed > int(free_.size()) + idle()) return false;
  for (int i = 0; i < needed; ++i) {
    if (free_.empty()) evict(idle_.front());
    table.pages.push_back(free_.back());
    free_.pop_back();
    pages_[table.pages.back()].holders = 1;
  }
  return true;
}

void PageCache::grow(int least) {
  constexpr int kSmallestGrowth = 8;
  const int before = allocated();
  for (int more = std::min(std::max({least, kSmallestGrowth, before / 4}), ceiling_ - before); more > 0;
       more /= 2) {
    try {
      grow_(before + more);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kOutOfMemory) throw;
      ceiling_ = before + more - 1;
      continue;
    }
    pages_.resize(before + more);
    for (int page = before + more - 1; page >= before; --page) free_.push_back(page);
    if (more < least) grow(least - more);
    return;
  }
}

void PageCache::evict(int page) {
  idle_.erase(pages_[page].idle);
  tree_.erase(*std::exchange(pages_[page].node, {}));
  free_.push_back(page);
}

void PageCache::publish(PageTable& table, std::span<const int32_t> tokens, bool last) {
  const int count = last ? ceil_div(int(tokens.size()), kPageTokens) : int(tokens.size()) / kPageTokens;
  for (; table.published < count && table.published >= table.dropped; ++table.published) {
    const int page = table.pages[table.published];
    // If another page holds the same tokens already, that one stays, and this table's next hangs from it.
    const auto [node, added] = tree_.emplace(key_of(table, tokens), Node{page, ++serials_});
    table.chain = node->second.serial;
    if (!added) continue;
    if (const auto shorter = std::exchange(pages_[page].node, node)) tree_.erase(*shorter);
  }
}

std::optional<PageCopy> PageCache::take_copy(PageTable& table) {
  if (table.copy) let_go(table.copy->from);
  return std::exchange(table.copy, {});
}

void PageCache::drop_before(PageTable& table, int token) {
  for (; table.dropped < token / kPageTokens; ++table.dropped)
    let_go(std::exchange(table.pages[table.dropped], -1));
}

void PageCache::release(PageTable& table) {
  take_copy(table);
  // Last first, so that a chain is evicted from its end.
  for (int index = int(table.pages.size()) - 1; index >= table.dropped; --index) let_go(table.pages[index]);
  table = {};
}

void PageCache::forget(int64_t mark) {
  for (int page = 0; page < allocated(); ++page)
    if (const Page& it = pages_[page];
        it.holders == 0 && it.node && int64_t((*it.node)->second.serial) > mark)
      evict(page);
}

int PageCache::held_alone(const PageTable& table) const {
  return int(
      std::ranges::count_if(table.pages, [&](int page) { return page >= 0 && pages_[page].holders == 1; }));
}

void PageCache::hold(int page) {
  if (pages_[page].holders++ == 0) idle_.erase(pages_[page].idle);
}

void PageCache::let_go(int page) {
  if (--pages_[page].holders > 0) return;
  if (pages_[page].node) {
    pages_[page].idle = idle_.insert(idle_.end(), page);
  } else {
    free_.push_back(page);
  }
}

}  // namespace plancha::engine
