#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "plan/cache.h"

namespace plancha::engine {

/// All that a sequence's keys depend on besides its tokens, and what else divides the cache. It is compared
/// in full, since a hash could be made to collide.
struct Origin {
  std::string salt;
  std::vector<int32_t> source;  // an encoder's keys depend on its whole text, and so do its decoder's
  bool encoder = false;
  int rotary_length = 0;  // of the pass whose rotary tables they have, if those are not the usual ones
  auto operator<=>(const Origin&) const = default;
};

/// The texts that have been computed, a node for each page's worth of tokens. A node lasts while anything
/// holds it: a page, a child or a sequence. So losing a page does not lose the way to those after it.
/// A recurrent model's snapshots are leaves of their own, each keyed by the tokens that lead up to it.
class PrefixTree {
 public:
  struct Key {
    uint64_t parent = 0;  // its serial, or 0 for none
    Origin origin;        // if it has no parent
    bool snapshot = false;
    uint64_t owner = 0;                       // if it is not full
    std::array<int32_t, kPageTokens> tokens;  // padded with -1
    auto operator<=>(const Key&) const = default;
  };
  /// A state that serves a text at this length, and at each of the tokens that it has `more` of.
  struct Snapshot {
    int length = 0;
    int decided = 0;  // as in PageTable
    std::vector<int32_t> more;
    bool passing = false;  // of little use once a sequence has gone on from it
  };
  struct Node {
    const Key* key;
    Node* parent;
    uint64_t serial;
    std::vector<int> pages;  // for each cache group, or -1; a snapshot has one, which stands for its bundle
    int holders = 0;
    bool wanted = false;  // a sequence would have started after it, had its pages all been there
    bool spare = false;   // its pages go first when they are idle
    Snapshot snapshot;

    bool complete() const;
  };

  Node* find(const Key& key);
  /// The key's node, held once more.
  Node& add(Key key, Node* parent, size_t groups);
  /// The complete sibling that shares the most of a key's first tokens, and how many, up to `most`.
  std::pair<Node*, int> nearest(const Key& key, int most);
  /// Whether a key's parent has any snapshot in the page after it.
  bool has_snapshots(Key key) const;
  void let_go(Node* node);

  size_t size() const { return nodes_.size(); }

 private:
  std::map<Key, Node> nodes_;
  uint64_t serials_ = 0;
};

}  // namespace plancha::engine
