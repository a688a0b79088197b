#include "engine/page_pool.h"

#include <algorithm>

#include "plancha/error.h"

namespace plancha::engine {

bool PagePool::provide(int count) {
  if (in_use() == 0) ceiling_ = limits_.pages;
  const int unwanted = std::max(idle() - limits_.idle, allocated() < limits_.small ? 0 : int(spare_.size()));
  if (const int missing = count - int(free_.size()) - unwanted; missing > 0) grow(missing);
  return count <= int(free_.size()) + idle();
}

void PagePool::grow(int least) {
  constexpr int kSmallestGrowth = 8;
  const int before = allocated();
  for (int more = std::min(std::max({least, kSmallestGrowth, before / 16}), ceiling_ - before); more > 0;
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

int PagePool::take() {
  if (free_.empty()) evict((spare_.empty() ? kept_ : spare_).front());
  const int page = free_.back();
  free_.pop_back();
  hold(page);
  return page;
}

void PagePool::hold(int page) {
  ++pages_[page].holders;
  move_to(page, nullptr);
}

void PagePool::let_go(int page) {
  if (--pages_[page].holders > 0) return;
  if (pages_[page].node != nullptr) {
    move_to(page, &kept_);
  } else {
    free_.push_back(page);
  }
}

void PagePool::place(int page, PrefixTree::Node& node, size_t group) {
  node.pages[group] = page;
  ++node.holders;
  displace(pages_[page]);
  pages_[page] = {pages_[page].holders, &node, group, ++placings_};
}

void PagePool::make_spare(int page) {
  if (pages_[page].list == &kept_) move_to(page, &spare_);
}

void PagePool::forget(int64_t mark) {
  for (int page = 0; page < allocated(); ++page)
    if (pages_[page].list != nullptr && pages_[page].placed > mark) evict(page);
}

void PagePool::evict(int page) {
  move_to(page, nullptr);
  displace(pages_[page]);
  free_.push_back(page);
}

void PagePool::displace(Page& page) {
  if (page.node != nullptr) page.node->pages[page.group] = -1;
  tree_.let_go(std::exchange(page.node, nullptr));
}

void PagePool::move_to(int page, std::list<int>* list) {
  Page& it = pages_[page];
  if (it.list != nullptr) it.list->erase(it.entry);
  if (list != nullptr) it.entry = list->insert(list->end(), page);
  it.list = list;
}

}  // namespace plancha::engine
