#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace plancha::text {

constexpr int32_t kUnbounded = std::numeric_limits<int32_t>::max();

/// Rules over bytes that call each other. A rule is a node from which paths lead to kReturn, and each call
/// of it has a counter of its own, for lengths.
struct Grammar {
  using Node = int32_t;
  static constexpr Node kReturn = 0;

  struct Edge {
    enum class Kind : uint8_t {
      kBytes,       // takes one byte from `low` to `high`
      kFree,        // takes nothing, like all that follow
      kCall,        // passes through the rule `argument`
      kCountBelow,  // needs the counter below `argument`, and raises it
      kCountUpTo,   // raises the counter, but not past `argument`
      kAtLeast,     // needs the counter at `argument` or more
      kClaim,       // needs the bits of `argument` clear in the counter, and sets them
      kHasClaimed,  // needs them set
      kNeeds,       // is pruned unless some text leads from `argument` to its end
    };
    Kind kind;
    uint8_t low = 0, high = 0;
    Node to;
    int32_t argument = 0;
  };

  /// A reply that may have calls is free text until one begins.
  enum class Role : uint8_t {
    kPlain,
    kFree,     // any text may follow
    kWatched,  // a call is about to begin, so free text beside this needs masks too
    kCommits,  // a byte that leads here ends every reading that does not
  };

  /// What a byte that leads to a place does to a set, whose items must differ.
  enum Event : uint8_t { kOpens = 1, kBeginsItem = 2, kEndsItem = 4, kCloses = 8 };

  struct Place {
    std::vector<Edge> edges;
    Role role = Role::kPlain;
    uint8_t events = 0;
    /// If positive, any string characters may come here and after, until the counter would pass this.
    int32_t text_limit = 0;
    /// Within a repetition that is written out, as in a{1,500}: the same place in its first turn.
    Node first_turn = kReturn;
  };

  std::vector<Place> places{1};
  Node start = kReturn;
  Node resume = kReturn;                    // where free text goes on, after what only looked like a call
  std::string_view source = "JSON schema";  // what errors call it
  std::string markers;                      // special tokens that occur in this may be written
  std::string_view marked_quote;            // Notation::quote
  /// For a tool whose values stand between tags: the rule for each parameter's values that are not strings.
  /// Other parameters have the one with no name, and other tools that with an empty one.
  using TypedValues = std::map<std::optional<std::string>, Node>;
  std::map<std::string, TypedValues> typed_values;

  Node add();
  /// These add an edge and return its end, which is a new node unless one is given.
  static constexpr Node kNew = -1;
  Node bytes(Node from, uint8_t low, uint8_t high, Node to = kNew);
  Node text(Node from, std::string_view text, Node to = kNew);
  Node skip(Node from, Node to = kNew) { return link(from, Edge::Kind::kFree, 0, to); }
  Node call(Node from, Node rule, Node to = kNew) { return link(from, Edge::Kind::kCall, rule, to); }
  /// One more of something that comes from `least` to `most` times.
  Node count(Node from, int32_t least, int32_t most, Node to = kNew);
  Node at_least(Node from, int32_t least, Node to = kNew) {
    return link(from, Edge::Kind::kAtLeast, least, to);
  }
  Node claim(Node from, int32_t bits) { return link(from, Edge::Kind::kClaim, bits, kNew); }
  Node has_claimed(Node from, int32_t bits, Node to) { return link(from, Edge::Kind::kHasClaimed, bits, to); }
  Node needs(Node from, Node rule) { return link(from, Edge::Kind::kNeeds, rule, kNew); }
  Node mark(Node node, uint8_t events) {
    places[node].events = events;
    return node;
  }

  [[noreturn]] void refuse(std::string_view problem) const;
  /// These count against the limits on a grammar's size, and on the work of making it.
  void grow(size_t parts = 1);
  void work(size_t steps);
  void renew_limits() { parts_ = work_ = 0; }

  /// For each node, whether some text leads from it to the end of its rule.
  std::vector<bool> finishing() const;
  /// Removes the edges after which no text could be finished. Returns whether any text is left.
  bool prune();

 private:
  Node link(Node from, Edge::Kind kind, int32_t argument, Node to);

  size_t parts_ = 0, work_ = 0;
};

template <class... Args>
[[noreturn]] void refuse_schema(std::format_string<Args...> problem, Args&&... args) {
  fail(ErrorKind::kInvalidArgument, "JSON schema: {}", formatted(problem, std::forward<Args>(args)...));
}

}  // namespace plancha::text
