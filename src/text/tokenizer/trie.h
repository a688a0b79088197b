#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

namespace plancha::text {

/// Byte strings by their prefixes. Nodes are numbered level by level, so a node's children are adjacent.
class Trie {
 public:
  using Node = uint32_t;
  /// No node's child, so it also stands for none.
  static constexpr Node kRoot = 0;

  struct Entry {
    std::string_view key;
    int32_t value;
  };

  /// Entries with an empty key are left out. The keys need not outlive the trie.
  explicit Trie(std::vector<Entry> entries = {});

  Node first_child(Node node) const { return nodes_[node].first_child; }
  Node end_child(Node node) const { return nodes_[node + 1].first_child; }
  uint8_t label(Node node) const { return labels_[node]; }
  /// Of the keys that end here, rising.
  std::span<const int32_t> values(Node node) const {
    return {values_.data() + nodes_[node].first_value, values_.data() + nodes_[node + 1].first_value};
  }

  Node child(Node node, char byte) const {
    const Node first = first_child(node);
    const void* found = std::memchr(labels_.data() + first, byte, end_child(node) - first);
    return found ? Node(static_cast<const uint8_t*>(found) - labels_.data()) : kRoot;
  }

  /// Calls found(size, value) for each key that `text` starts with, shortest first.
  template <class Found>
  void prefixes(std::string_view text, Found found, Node node = kRoot) const {
    for (size_t size = 0; size < text.size() && (node = child(node, text[size])) != kRoot;) {
      ++size;
      if (!values(node).empty()) found(size, values(node).back());
    }
  }

  struct Match {
    size_t size = 0;  // 0 if there is none
    int32_t value = 0;
  };
  Match longest_prefix(std::string_view text, Node node = kRoot) const {
    Match match;
    const auto keep = [&](size_t size, int32_t value) { match = {size, value}; };
    prefixes(text, keep, node);
    return match;
  }

 private:
  struct Links {
    Node first_child;
    uint32_t first_value;
  };

  std::vector<Links> nodes_;  // and one more, which ends the last node's ranges
  std::vector<uint8_t> labels_;
  std::vector<int32_t> values_;
};

}  // namespace plancha::text
