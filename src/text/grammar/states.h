#pragma once

#include <array>
#include <map>
#include <unordered_map>

#include "text/grammar/automaton.h"

namespace plancha::text {

/// A grammar as a deterministic automaton, built as it is used. A state is a set of call stacks.
class States {
 public:
  using Id = int32_t;
  static constexpr Id kDead = 0;

  explicit States(const Grammar& grammar);

  Id start(Grammar::Node rule);
  Id next(Id state, uint8_t byte) {
    const Id known = next_[state][byte];
    return known >= 0 ? known : find_next(state, byte);
  }
  Id next(Id state, std::string_view bytes);
  bool can_end(Id state) const { return traits_[state].can_end; }
  bool can_go_on(Id state) const { return traits_[state].can_go_on; }
  /// In free text, with no call in sight.
  bool is_idle(Id state) const { return traits_[state].is_free && !traits_[state].is_watched; }

  /// How many bytes may come next, white space apart.
  int count_next(Id state);
  /// The Grammar::Event bits of the byte that led here, and how deep in rules it was.
  std::pair<uint8_t, int> events(Id state) const { return {traits_[state].events, traits_[state].depth}; }
  const Grammar& grammar() const { return grammar_; }

  /// How many characters of any kind a state takes within a string, and its stacks that are not in one.
  std::pair<int32_t, Id> split_text(Id state);

  /// The work between two calls of this is limited, so that no schema can stall the engine.
  void start_token() { work_ = 0; }
  /// Makes states cheaper, once they have been adopted. False if they are as cheap as they get.
  bool follow_fewer_turns();
  bool is_full() const;
  /// Takes over one state from another automaton, and returns its id here.
  Id adopt(const States& other, Id state);

 private:
  /// The top of a stack. Frames are shared, so equal stacks have equal indices.
  struct Frame {
    Grammar::Node node;
    int32_t counter = 0;
    int32_t caller = -1;  // where to go on after kReturn
    bool operator==(const Frame&) const = default;
  };
  struct FrameHash {
    size_t operator()(const Frame& frame) const {
      return ((size_t(frame.node) << 24) + frame.counter) * 0x9e3779b97f4a7c15 + frame.caller;
    }
  };
  using Stacks = std::vector<int32_t>;  // rising; each top takes a byte next, ends the text or has events
  struct Traits {
    bool can_end = false, can_go_on = false, is_free = false, is_watched = false;
    uint8_t events = 0;
    int depth = 0, next_count = -1;  // the count is made when it is first asked for
  };

  Traits traits_of(const Stacks& stacks) const;
  void spend(size_t work);
  int32_t index_of(Frame frame);
  Id id_of(Stacks stacks);
  void drop_middle_turns(Stacks& stacks) const;
  Id follow_free_edges(std::vector<Frame> open);
  Id find_next(Id state, uint8_t byte);

  const Grammar& grammar_;
  std::vector<Frame> frames_;
  std::unordered_map<Frame, int32_t, FrameHash> frame_indices_;
  std::vector<int64_t> visits_;  // for each frame, the last search that reached it
  int64_t search_ = 0;
  size_t work_ = 0;
  size_t turns_ = 16;  // of a repetition that are followed at once, at each end
  std::map<Stacks, Id> ids_;
  std::vector<const Stacks*> stacks_;
  std::vector<Traits> traits_;
  std::vector<std::array<Id, 256>> next_;  // -1 until needed
};

}  // namespace plancha::text
