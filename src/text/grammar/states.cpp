#include "text/grammar/states.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace plancha::text {
namespace {

using enum Grammar::Edge::Kind;

constexpr size_t kMaxStates = 1 << 12, kMaxFrames = 1 << 16;  // about 4 MB each
// In edges looked at. Branches that overlap can double the stacks at each level, or the states at each byte.
constexpr size_t kMaxWork = 1 << 21, kWorkOfState = 64;

}  // namespace

States::States(const Grammar& grammar) : grammar_(grammar) { id_of({}); }

States::Id States::start(Grammar::Node rule) { return follow_free_edges({{rule}}); }

States::Id States::next(Id state, std::string_view bytes) {
  for (size_t at = 0; at < bytes.size() && state != kDead; ++at) state = next(state, uint8_t(bytes[at]));
  return state;
}

int States::count_next(Id state) {
  if (traits_[state].next_count >= 0) return traits_[state].next_count;
  int count = 0;
  for (int byte = ' ' + 1; byte <= 0xff; ++byte) count += next(state, uint8_t(byte)) != kDead;
  return traits_[state].next_count = count;
}

States::Traits States::traits_of(const Stacks& stacks) const {
  Traits traits;
  for (const int32_t index : stacks) {
    const Grammar::Place& place = grammar_.places[frames_[index].node];
    if (place.events != 0) {
      traits.events |= place.events;
      traits.depth = 0;
      for (int32_t frame = index; frame >= 0; frame = frames_[frame].caller) ++traits.depth;
      if (std::ranges::count(place.edges, kBytes, &Grammar::Edge::kind) == 0) continue;
    }
    (frames_[index].node == Grammar::kReturn ? traits.can_end : traits.can_go_on) = true;
    traits.is_free |= place.role == Grammar::Role::kFree;
    traits.is_watched |= place.role == Grammar::Role::kWatched;
  }
  return traits;
}

void States::spend(size_t work) {
  work_ += work;
  if (work_ > kMaxWork) grammar_.refuse("it can be read in too many ways at once");
}

int32_t States::index_of(Frame frame) {
  const auto [known, is_new] = frame_indices_.try_emplace(frame, frames_.size());
  if (is_new) {
    frames_.push_back(frame);
    visits_.push_back(0);
  }
  return known->second;
}

States::Id States::id_of(Stacks stacks) {
  const auto [known, is_new] = ids_.try_emplace(std::move(stacks), stacks_.size());
  if (is_new) {
    work_ += kWorkOfState;
    stacks_.push_back(&known->first);
    traits_.push_back(traits_of(known->first));
    next_.emplace_back().fill(-1);
  }
  return known->second;
}

// A text may be in many turns of a repetition at once: in .{1,500}, one for each character at which the match
// may have begun. Those with the most room and those nearest their end are kept. To drop a reading can only
// lose valid texts, and never admits another.
void States::drop_middle_turns(Stacks& stacks) const {
  if (stacks.size() <= 2 * turns_) return;
  const auto group = [&](int32_t index) {
    return std::pair(grammar_.places[frames_[index].node].first_turn, frames_[index].caller);
  };
  std::ranges::sort(stacks, {}, [&](int32_t index) { return std::pair(group(index), frames_[index].node); });
  Stacks kept;
  for (size_t at = 0; at < stacks.size(); ++at) {
    const auto own = group(stacks[at]);
    const bool middle = own.first != Grammar::kReturn && at >= turns_ && at + turns_ < stacks.size() &&
                        group(stacks[at - turns_]) == own && group(stacks[at + turns_]) == own;
    if (!middle) kept.push_back(stacks[at]);
  }
  stacks = std::move(kept);
}

States::Id States::follow_free_edges(std::vector<Frame> open) {
  Stacks stacks;
  for (++search_; !open.empty();) {
    const Frame frame = open.back();
    open.pop_back();
    if (frame.node == Grammar::kReturn && frame.caller >= 0) {
      open.push_back(frames_[frame.caller]);
      continue;
    }
    const int32_t index = index_of(frame);
    if (std::exchange(visits_[index], search_) == search_) continue;
    spend(1 + grammar_.places[frame.node].edges.size());
    bool rests = frame.node == Grammar::kReturn || grammar_.places[frame.node].events != 0;
    for (const Grammar::Edge& edge : grammar_.places[frame.node].edges) {
      Frame after{edge.to, frame.counter, frame.caller};
      const bool below = frame.counter < edge.argument;
      rests = rests || edge.kind == kBytes;
      if (edge.kind == kBytes || (edge.kind == kCountBelow && !below) || (edge.kind == kAtLeast && below))
        continue;
      const int32_t claimed = frame.counter & edge.argument;
      if ((edge.kind == kClaim && claimed != 0) || (edge.kind == kHasClaimed && claimed != edge.argument))
        continue;
      if (edge.kind == kClaim) after.counter |= edge.argument;
      if (below && (edge.kind == kCountBelow || edge.kind == kCountUpTo)) ++after.counter;
      open.push_back(edge.kind == kCall ? Frame{edge.argument, 0, index_of(after)} : after);
    }
    if (rests) stacks.push_back(index);
  }
  drop_middle_turns(stacks);
  std::ranges::sort(stacks);
  return id_of(std::move(stacks));
}

States::Id States::find_next(Id state, uint8_t byte) {
  // The bytes round this one that take the same edges get the same answer.
  int low = 0, high = 255;
  std::vector<Frame> after;
  for (const int32_t index : *stacks_[state]) {
    const Frame frame = frames_[index];
    spend(grammar_.places[frame.node].edges.size());
    for (const Grammar::Edge& edge : grammar_.places[frame.node].edges) {
      if (edge.kind != kBytes) continue;
      const bool taken = byte >= edge.low && byte <= edge.high;
      if (taken) after.push_back({edge.to, frame.counter, frame.caller});
      if (edge.low <= byte) low = std::max(low, taken ? edge.low : edge.high + 1);
      if (edge.high >= byte) high = std::min(high, taken ? edge.high : edge.low - 1);
    }
  }
  const auto commits = [&](Frame frame) {
    return grammar_.places[frame.node].role == Grammar::Role::kCommits;
  };
  if (std::ranges::any_of(after, commits)) std::erase_if(after, std::not_fn(commits));
  const Id found = after.empty() ? kDead : follow_free_edges(std::move(after));
  std::fill(next_[state].begin() + low, next_[state].begin() + high + 1, found);
  return found;
}

std::pair<int32_t, States::Id> States::split_text(Id state) {
  int32_t room = 0;
  Stacks others;
  for (const int32_t index : *stacks_[state]) {
    // The counter already includes the character that comes next.
    const int32_t limit = grammar_.places[frames_[index].node].text_limit;
    if (limit > 0) room = std::max(room, limit == kUnbounded ? limit : limit - frames_[index].counter + 1);
    if (limit == 0) others.push_back(index);
  }
  return {room, id_of(std::move(others))};
}

bool States::follow_fewer_turns() {
  if (turns_ == 1) return false;
  turns_ /= 4;
  return true;
}

bool States::is_full() const { return next_.size() > kMaxStates || frames_.size() > kMaxFrames; }

States::Id States::adopt(const States& other, Id state) {
  turns_ = other.turns_;
  Stacks kept = *other.stacks_[state];
  other.drop_middle_turns(kept);
  std::ranges::sort(kept);
  const std::vector<Frame>& old = other.frames_;
  // A frame comes after its caller, so one pass back finds those in use, and one forward copies them.
  std::vector<bool> used(old.size());
  std::vector<int32_t> moved(old.size());
  for (const int32_t index : kept) used[index] = true;
  for (size_t index = old.size(); index-- > 0;) {
    if (used[index] && old[index].caller >= 0) used[old[index].caller] = true;
  }
  for (size_t index = 0; index < old.size(); ++index) {
    const auto [node, counter, caller] = old[index];
    if (used[index]) moved[index] = index_of({node, counter, caller < 0 ? caller : moved[caller]});
  }
  for (int32_t& index : kept) index = moved[index];
  return id_of(std::move(kept));
}

}  // namespace plancha::text
