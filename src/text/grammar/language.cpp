#include "text/grammar/language.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

const Ranges kEveryCharacter{{0, kLastCharacter}};

Ranges common(const Ranges& first, const Ranges& second) {
  Ranges both;
  for (auto a = first.begin(), b = second.begin(); a != first.end() && b != second.end();) {
    const char32_t low = std::max(a->first, b->first), high = std::min(a->second, b->second);
    if (low <= high) both.emplace_back(low, high);
    ++(a->second == high ? a : b);
  }
  return both;
}

}  // namespace

Ranges merged(Ranges ranges) {
  std::ranges::sort(ranges);
  Ranges apart;
  for (const auto& [low, high] : ranges) {
    if (apart.empty() || low > apart.back().second + 1) apart.emplace_back(low, high);
    apart.back().second = std::max(apart.back().second, high);
  }
  return apart;
}

Ranges opposite(const Ranges& ranges) {
  Ranges others;
  char32_t next = 0;
  for (const auto& [low, high] : ranges) {
    if (low > next) others.emplace_back(next, low - 1);
    next = high + 1;
  }
  if (next <= kLastCharacter) others.emplace_back(next, kLastCharacter);
  return others;
}

bool holds(const Ranges& ranges, char32_t character) {
  const auto found = std::ranges::lower_bound(ranges, character, {}, &Ranges::value_type::second);
  return found != ranges.end() && found->first <= character;
}

Language Language::of(Grammar& grammar, const std::vector<std::string_view>& texts) {
  Language tree(grammar);
  std::map<std::pair<State, char32_t>, State> children;
  for (const std::string_view text : texts) {
    State state = kStart;
    for (size_t at = 0; at < text.size();) {
      const char32_t character = next_character(text, at);
      State& child = children[{state, character}];
      if (child == kStart) child = tree.step(state, {{character, character}}, tree.add());
      state = child;
    }
    tree.skip(state, kEnd);
  }
  return tree;
}

Language Language::at_least(Grammar& grammar, int32_t characters) {
  Language chain(grammar);
  State state = kStart;
  while (characters-- > 0) state = chain.step(state, kEveryCharacter, chain.add());
  chain.skip(chain.step(state, kEveryCharacter, state), kEnd);
  return chain;
}

Language Language::without(Grammar& grammar, std::string_view part) {
  Language with(grammar);
  State state = with.step(kStart, kEveryCharacter, kStart);
  for (size_t at = 0; at < part.size();) {
    const char32_t character = next_character(part, at);
    state = with.step(state, {{character, character}}, with.add());
  }
  with.skip(with.step(state, kEveryCharacter, state), kEnd);
  return ~with;
}

Language::State Language::add() {
  places.emplace_back();
  return State(places.size() - 1);
}

Language::State Language::link(State from, std::shared_ptr<const Ranges> characters, State to) {
  grammar_->grow(characters ? characters->size() : 1);
  places[from].steps.push_back({std::move(characters), to});
  return to;
}

Language::State Language::step(State from, Ranges characters, State to) {
  return characters.empty() ? to : link(from, std::make_shared<Ranges>(std::move(characters)), to);
}

bool Language::rests(State state) const {
  return state == kEnd ||
         std::ranges::any_of(places[state].steps, [](const Step& step) { return bool(step.characters); });
}

// The other's free steps wait until this one rests, so that few pairs arise.
Language Language::operator&(const Language& other) const {
  using Pair = std::pair<State, State>;
  Language both(*grammar_);
  std::vector<Pair> pairs{{kStart, kStart}, {kEnd, kEnd}};
  std::map<Pair, State> states{{pairs[kStart], kStart}, {pairs[kEnd], kEnd}}, first_turns;
  const auto state_of = [&](State a, State b) {
    const auto [known, is_new] = states.emplace(Pair(a, b), pairs.size());
    if (!is_new) return known->second;
    pairs.emplace_back(a, b);
    const State turn_a = places[a].first_turn, turn_b = other.places[b].first_turn, state = both.add();
    if (turn_a != kStart || turn_b != kStart) {
      const Pair turn(turn_a == kStart ? a : turn_a, turn_b == kStart ? b : turn_b);
      both.places[state].first_turn = first_turns.emplace(turn, state).first->second;
    }
    return state;
  };
  for (State state = 0; state < State(pairs.size()); ++state) {
    const auto [a, b] = pairs[state];
    for (const Step& own : places[a].steps) {
      if (!own.characters) both.skip(state, state_of(own.to, b));
      for (const Step& its : other.places[b].steps) {
        if (!own.characters || !its.characters) continue;
        grammar_->grow();
        Ranges shared = common(*own.characters, *its.characters);
        if (!shared.empty()) both.step(state, std::move(shared), state_of(own.to, its.to));
      }
    }
    for (const Step& its : other.places[b].steps)
      if (!its.characters && rests(a)) both.skip(state, state_of(a, its.to));
  }
  return both;
}

Language::Set Language::closure(Set open) const {
  std::set<State> seen;
  while (!open.empty()) {
    const State state = open.back();
    open.pop_back();
    if (!seen.insert(state).second) continue;
    for (const Step& step : places[state].steps)
      if (!step.characters) open.push_back(step.to);
  }
  grammar_->grow(seen.size());
  std::ranges::copy_if(seen, std::back_inserter(open), [&](State state) { return rests(state); });
  return open;
}

Language::Set Language::after(const Set& states, char32_t character) const {
  Set next;
  for (const State state : states) {
    grammar_->grow(places[state].steps.size() / 16);
    for (const Step& step : places[state].steps)
      if (step.characters && holds(*step.characters, character)) next.push_back(step.to);
  }
  return closure(std::move(next));
}

// Each of its states is a set of this one's.
Language Language::operator~() const {
  Language others(*grammar_);
  std::vector<Set> sets{closure({kStart}), {}};
  std::map<Set, State> states{{sets[kStart], kStart}};
  for (State state = 0; state < State(sets.size()); ++state) {
    if (state == kEnd) continue;
    const Set set = sets[state];
    if (!std::ranges::binary_search(set, kEnd)) others.skip(state, kEnd);
    std::set<char32_t> cuts{0, kLastCharacter + 1};
    for (const State member : set) {
      for (const Step& step : places[member].steps) {
        if (!step.characters) continue;
        grammar_->grow(step.characters->size());
        for (const auto& [low, high] : *step.characters) cuts.insert({low, high + 1});
      }
    }
    std::map<State, Ranges> targets;
    for (auto cut = cuts.begin(); *cut <= kLastCharacter; ++cut) {
      const auto [known, is_new] = states.emplace(after(set, *cut), sets.size());
      if (is_new) {
        sets.push_back(known->first);
        others.add();
      }
      targets[known->second].emplace_back(*cut, *std::next(cut) - 1);
    }
    for (auto& [to, ranges] : targets) others.step(state, merged(std::move(ranges)), to);
  }
  return others;
}

bool Language::contains(std::string_view text) const {
  Set states = closure({kStart});
  for (size_t at = 0; at < text.size() && !states.empty();) states = after(states, next_character(text, at));
  return std::ranges::binary_search(states, kEnd);
}

std::vector<int32_t> Language::distances() const {
  std::vector<std::vector<std::pair<State, int32_t>>> sources(places.size());
  for (State state = 0; state < State(places.size()); ++state)
    for (const Step& step : places[state].steps) sources[step.to].emplace_back(state, bool(step.characters));
  std::vector<int32_t> distances(places.size(), kUnbounded);
  distances[kEnd] = 0;
  for (std::deque<State> open{kEnd}; !open.empty();) {
    const State state = open.front();
    open.pop_front();
    for (const auto& [source, length] : sources[state]) {
      if (distances[source] <= distances[state] + length) continue;
      distances[source] = distances[state] + length;
      open.insert(length == 0 ? open.begin() : open.end(), source);
    }
  }
  return distances;
}

}  // namespace plancha::text
