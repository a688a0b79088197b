#include "engine/page_pool.h"

#include <algorithm>

#include "plancha/error.h"

namespace plancha::engine {

bool PagePool::provide(int count) {
  if (in_use() == 0) lift_ceiling();
  const int unwanted = std::max(idle() - limits_.idle, allocated() < limits_.small ? 0 : spare_.pages);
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
  if (free_.empty()) evict((spare_.pages == 0 ? kept_ : spare_).entries.front());
  const int page = free_.back();
  free_.pop_back();
  pages_[page].predicted = 0;
  hold(page);
  return page;
}

const std::vector<int>& PagePool::take_bundle(int count) {
  std::vector<int> pages(count);
  for (int& page : pages) page = take();
  Page& first = pages_[pages.front()];
  return first.bundle = std::move(pages);
}

void PagePool::hold(int page) {
  ++pages_[page].holders;
  move_to(page, nullptr);
}

void PagePool::let_go(int page) {
  if (--pages_[page].holders > 0) return;
  if (const PrefixTree::Node* node = pages_[page].node) {
    move_to(page, node->spare ? &spare_ : &kept_);
  } else {
    set_free(page);
  }
}

void PagePool::place(int page, PrefixTree::Node& node, size_t group) {
  node.pages[group] = page;
  ++node.holders;
  Page& it = pages_[page];
  displace(it);
  it.node = &node;
  it.group = group;
  it.placed = ++placings_;
}

void PagePool::make_spare(int page) {
  if (pages_[page].queue == &kept_) move_to(page, &spare_);
}

void PagePool::forget(int64_t mark) {
  for (int page = 0; page < allocated(); ++page)
    if (pages_[page].queue != nullptr && pages_[page].placed > mark) evict(page);
}

void PagePool::evict(int page) {
  move_to(page, nullptr);
  displace(pages_[page]);
  set_free(page);
}

void PagePool::set_free(int page) {
  if (pages_[page].bundle.empty()) free_.push_back(page);
  for (const int each : std::exchange(pages_[page].bundle, {})) {
    pages_[each].holders = 0;
    free_.push_back(each);
  }
}

void PagePool::displace(Page& page) {
  if (page.node != nullptr) page.node->pages[page.group] = -1;
  tree_.let_go(std::exchange(page.node, nullptr));
}

void PagePool::move_to(int page, Queue* queue) {
  Page& it = pages_[page];
  const int size = std::max(int(it.bundle.size()), 1);
  if (it.queue != nullptr) {
    it.queue->entries.erase(it.entry);
    it.queue->pages -= size;
  }
  if (queue != nullptr) {
    it.entry = queue->entries.insert(queue->entries.end(), page);
    queue->pages += size;
  }
  it.queue = queue;
}

}  // namespace plancha::engine
