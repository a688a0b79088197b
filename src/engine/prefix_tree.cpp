#include "engine/prefix_tree.h"

#include <algorithm>
#include <tuple>

namespace plancha::engine {
namespace {

auto family(const PrefixTree::Key& key) { return std::tie(key.parent, key.origin, key.snapshot); }

}  // namespace

bool PrefixTree::Node::complete() const { return std::ranges::min(pages) >= 0; }

PrefixTree::Node* PrefixTree::find(const Key& key) {
  const auto found = nodes_.find(key);
  return found == nodes_.end() ? nullptr : &found->second;
}

PrefixTree::Node& PrefixTree::add(Key key, Node* parent, size_t groups) {
  const auto [entry, added] = nodes_.try_emplace(std::move(key));
  if (added) {
    entry->second = {&entry->first, parent, ++serials_, std::vector(groups, -1)};
    if (parent != nullptr) ++parent->holders;
  }
  ++entry->second.holders;
  return entry->second;
}

// In sorted order, the common start shrinks with the distance from the key, either way.
std::pair<PrefixTree::Node*, int> PrefixTree::nearest(const Key& key, int most) {
  std::pair<Node*, int> best = {nullptr, 0};
  const auto scan = [&](auto entry, auto end) {
    for (; entry != end; ++entry) {
      const Key& other = entry->first;
      if (family(other) != family(key) || other.owner != key.owner) return;
      const int common =
          std::min(int(std::ranges::mismatch(key.tokens, other.tokens).in1 - key.tokens.begin()), most);
      if (common <= best.second) return;
      if (entry->second.complete()) best = {&entry->second, common};
    }
  };
  const auto place = nodes_.lower_bound(key);
  scan(place, nodes_.end());
  scan(std::reverse_iterator(place), nodes_.rend());
  return best;
}

bool PrefixTree::has_snapshots(Key key) const {
  key.snapshot = true;
  key.owner = 0;
  key.tokens.fill(-1);
  const auto first = nodes_.lower_bound(key);
  return first != nodes_.end() && family(first->first) == family(key);
}

void PrefixTree::let_go(Node* node) {
  while (node != nullptr && --node->holders == 0) {
    const auto entry = nodes_.find(*node->key);
    node = node->parent;
    nodes_.erase(entry);
  }
}

}  // namespace plancha::engine
