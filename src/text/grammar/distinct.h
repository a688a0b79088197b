#pragma once

#include <memory>
#include <set>

#include "text/grammar/states.h"

namespace plancha::text {

/// Keeps the items of a set apart, or the keys of an object. No automaton can remember them, so the grammar
/// only marks where they begin and end.
class Distinct {
 public:
  bool is_active() const { return !levels_.empty(); }

  /// Follows bytes that the grammar takes from `state`. False if they end an item that has come before.
  bool put(States& states, States::Id state, std::string_view bytes);
  /// Makes copies cheap again.
  void settle();
  /// Whether the bytes repeat no item, and leave a way to end the next one without doing so.
  bool admits(States& states, States::Id state, std::string_view bytes) const;

 private:
  struct Items {
    std::set<std::string> values, texts;  // the texts have no white space
  };
  /// An open array or object.
  struct Level {
    int depth;
    bool in_item = false;
    std::string item, squeezed;  // so far, with and without its white space
    std::shared_ptr<const Items> settled = std::make_shared<Items>();
    Items recent;
    size_t count = 0;
  };

  bool end_item(Level& level, std::string_view marked_quote);
  bool may_repeat(States& states, States::Id state, std::string_view more) const;
  bool has_way_on(States& states, States::Id state, int& budget) const;

  std::vector<Level> levels_;
};

}  // namespace plancha::text
