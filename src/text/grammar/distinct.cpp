#include "text/grammar/distinct.h"

#include <algorithm>

#include "text/grammar/schema.h"
#include "text/reply_layout.h"

namespace plancha::text {
namespace {

// Bytes tried in search of an item that is new. If it takes more, there are so many ways on that one will do.
constexpr int kMaxTries = 2048;
constexpr int kWideChoice = 10;  // of bytes, as among the digits

bool has_start(const std::set<std::string>& texts, const std::string& start) {
  const auto found = texts.lower_bound(start);
  return found != texts.end() && found->starts_with(start);
}

}  // namespace

bool Distinct::put(States& states, States::Id state, std::string_view bytes) {
  for (const char byte : bytes) {
    state = states.next(state, uint8_t(byte));
    const auto [events, depth] = states.events(state);
    // Those left by readings that have died go too.
    while (events != 0 && is_active() && levels_.back().depth > depth - bool(events & Grammar::kOpens))
      levels_.pop_back();
    const bool own = events != 0 && is_active() && levels_.back().depth == depth;
    if (own && (events & Grammar::kEndsItem) != 0 && !end_item(levels_.back(), states.grammar().marked_quote))
      return false;
    for (Level& level : levels_) {
      if (level.in_item) level.item += byte;
      if (level.in_item && !is_blank(byte)) level.squeezed += byte;
    }
    if ((events & Grammar::kOpens) != 0) levels_.push_back({.depth = depth, .in_item = true});
    if (own && (events & Grammar::kBeginsItem) != 0) levels_.back().in_item = true;
    if (own && (events & Grammar::kCloses) != 0) levels_.pop_back();
  }
  return true;
}

bool Distinct::end_item(Level& level, std::string_view marked_quote) {
  level.in_item = false;
  const std::string item = std::exchange(level.item, {});
  if (level.squeezed.empty()) return true;
  std::string value = json_identity(ValueReader::read(item, marked_quote));
  level.recent.texts.insert(std::exchange(level.squeezed, {}));
  ++level.count;
  return !level.settled->values.contains(value) && level.recent.values.insert(std::move(value)).second;
}

void Distinct::settle() {
  for (Level& level : levels_) {
    if (level.recent.values.empty()) continue;
    Items all = *level.settled;
    all.values.merge(level.recent.values);
    all.texts.merge(level.recent.texts);
    level.recent = {};
    level.settled = std::make_shared<Items>(std::move(all));
  }
}

// An item is safe once it differs from those before, with a wide choice ahead. Its text alone does not tell,
// since a value has many spellings: 1.0 is 1, and keys come in any order.
bool Distinct::may_repeat(States& states, States::Id state, std::string_view more) const {
  return std::ranges::any_of(levels_, [&](const Level& level) {
    if (!level.in_item || level.count == 0) return false;
    if (states.count_next(state) < kWideChoice) return true;
    for (const uint8_t byte : std::string_view(",]:="))
      if ((states.events(states.next(state, byte)).first & Grammar::kEndsItem) != 0) return true;
    if (level.recent.texts.empty() && !has_start(level.settled->texts, level.squeezed)) return false;
    std::string start = level.squeezed;
    std::ranges::remove_copy_if(more, std::back_inserter(start), is_blank);
    return has_start(level.settled->texts, start) || has_start(level.recent.texts, start);
  });
}

bool Distinct::has_way_on(States& states, States::Id state, int& budget) const {
  if (!may_repeat(states, state, "")) return true;
  // From the last byte down, since brackets close there. Padding leads nowhere new.
  const bool pads = states.next(state, uint8_t('\n')) != States::kDead ||
                    states.next(state, uint8_t('\t')) != States::kDead;
  for (int code = 0xff; code >= ' ' + pads; --code) {
    const States::Id next = states.next(state, uint8_t(code));
    if (next == States::kDead) continue;
    if (--budget < 0) return true;
    Distinct after = *this;
    if (!after.put(states, state, std::string(1, char(code)))) continue;
    if (!after.is_active() || after.levels_[0].count > levels_[0].count ||
        after.has_way_on(states, next, budget))
      return true;
  }
  return false;
}

bool Distinct::admits(States& states, States::Id state, std::string_view bytes) const {
  States::Id end = state;
  bool has_events = false;
  for (const uint8_t byte : bytes) has_events |= states.events(end = states.next(end, byte)).first != 0;
  if (!has_events && !may_repeat(states, end, bytes)) return true;
  Distinct after = *this;
  int budget = kMaxTries;
  return after.put(states, state, bytes) && after.has_way_on(states, end, budget);
}

}  // namespace plancha::text
