#include <algorithm>
#include <bit>
#include <utility>

#include "base/arithmetic.h"
#include "text/grammar.h"
#include "text/grammar/characters.h"
#include "text/grammar/distinct.h"
#include "text/tokenizer/trie.h"
#include "text/tokenizer/unicode.h"

// A mask comes from walking a trie of the tokens beside the automaton. Outside strings the walk ends
// within a few bytes. Inside one nearly every token fits, so those of plain text have their masks ready.
namespace plancha::text {
namespace {

using Mask = std::vector<uint32_t>;

constexpr size_t kLongestPlain = 32;  // characters
constexpr size_t kMaxMasks = 128;     // kept by a matcher: 2 MB for 128,000 tokens

void allow(Mask& mask, int32_t token) { mask[token / 32] |= 1U << token % 32; }

/// Whole characters that every string holds as they are.
bool is_plain(std::string_view bytes) {
  return std::ranges::all_of(bytes, [](uint8_t byte) { return byte >= 0x80 || is_plain_ascii(byte); }) &&
         is_utf8(bytes) && count_characters(bytes) <= kLongestPlain;
}

}  // namespace

struct TokenIndex {
  std::vector<std::string> bytes;  // empty for special tokens
  std::vector<std::pair<int32_t, std::string>> special;
  Trie plain, others;
  std::vector<Mask> plain_up_to;  // by the most characters
};

std::shared_ptr<const TokenIndex> index_tokens(const Tokenizer& tokenizer, int logits) {
  auto index = std::make_shared<TokenIndex>();
  index->bytes.resize(logits);
  std::vector<Mask>& masks = index->plain_up_to;
  masks.assign(kLongestPlain + 1, Mask(ceil_div(logits, 32)));
  std::vector<Trie::Entry> plain, others;
  for (int32_t token = 0; token < logits; ++token) {
    (tokenizer.is_special(token) ? index->special.emplace_back(token, "").second : index->bytes[token]) =
        tokenizer.token_bytes(token);
    const std::string_view bytes = index->bytes[token];
    const bool fits_strings = !bytes.empty() && is_plain(bytes);
    (fits_strings ? plain : others).push_back({bytes, token});
    if (fits_strings) allow(masks[count_characters(bytes)], token);
  }
  for (size_t most = 1; most < masks.size(); ++most) {
    std::ranges::transform(masks[most], masks[most - 1], masks[most].begin(), std::bit_or());
  }
  index->plain = Trie(std::move(plain));
  index->others = Trie(std::move(others));
  return index;
}

/// What a matcher and its copies have found out so far.
class GrammarMatcher::Machine {
 public:
  Machine(std::shared_ptr<const Grammar> rules, std::shared_ptr<const TokenIndex> tokens,
          std::vector<int32_t> ends)
      : grammar(std::move(rules)), index(std::move(tokens)), end_tokens(std::move(ends)), states(*grammar) {
    std::erase_if(end_tokens, [&](int32_t token) { return !is_known(token); });
    for (const auto& [token, text] : index->special)
      if (!text.empty() && grammar->markers.contains(text)) markers_.emplace(token, text);
  }

  std::string_view bytes_of(int32_t token) const {
    if (const auto marker = markers_.find(token); marker != markers_.end()) return marker->second;
    return is_known(token) ? std::string_view(index->bytes[token]) : "";
  }

  Mask make_mask(States::Id state) {
    states.start_token();
    const auto [room, outside_text] = states.split_text(state);
    Mask mask = index->plain_up_to[std::min<size_t>(room, kLongestPlain)];
    if (size_t(room) < kLongestPlain) walk(index->plain, Trie::kRoot, outside_text, mask);
    walk(index->others, Trie::kRoot, state, mask);
    for (const auto& [token, text] : markers_)
      if (states.next(state, text) != States::kDead) allow(mask, token);
    for (const int32_t token : end_tokens) {
      allow(mask, token);
      if (!states.can_end(state)) mask[token / 32] ^= 1U << token % 32;
    }
    return mask;
  }

  /// Text that leaves room for one more character of any kind can still become anything.
  const Mask& without_repeats(const Mask& mask, States::Id state, const Distinct& distinct) {
    const auto room = size_t(states.split_text(state).first);
    const Mask& safe = index->plain_up_to[std::clamp<size_t>(room, 1, kLongestPlain + 1) - 1];
    filtered_ = mask;
    std::unordered_map<std::string_view, bool> lines;
    for (size_t word = 0; word < mask.size(); ++word) {
      for (uint32_t bits = mask[word] & ~safe[word]; bits != 0; bits &= bits - 1) {
        const int bit = std::countr_zero(bits);
        std::string_view bytes = bytes_of(int32_t(word) * 32 + bit);
        // Many tokens differ only in the indentation that they end with.
        const size_t line_end = bytes.find('\n');
        const bool indents = line_end != bytes.npos && std::ranges::all_of(bytes.substr(line_end), is_blank);
        if (indents) bytes = bytes.substr(0, line_end + 1);
        const auto known = indents ? lines.find(bytes) : lines.end();
        const bool admitted = known != lines.end() ? known->second : distinct.admits(states, state, bytes);
        if (indents) lines.emplace(bytes, admitted);
        if (!admitted) filtered_[word] ^= 1U << bit;
      }
    }
    return filtered_;
  }

  std::shared_ptr<const Grammar> grammar;
  std::shared_ptr<const TokenIndex> index;
  std::vector<int32_t> end_tokens;
  States states;
  std::unordered_map<States::Id, Mask> masks;

 private:
  bool is_known(int32_t token) const { return token >= 0 && token < std::ssize(index->bytes); }

  void walk(const Trie& trie, Trie::Node node, States::Id state, Mask& mask) {
    for (Trie::Node child = trie.first_child(node), end = trie.end_child(node); child < end; ++child) {
      const States::Id next = states.next(state, trie.label(child));
      if (next == States::kDead) continue;
      for (const int32_t token : trie.values(child)) allow(mask, token);
      walk(trie, child, next, mask);
    }
  }

  std::unordered_map<int32_t, std::string_view> markers_;  // the special tokens that the grammar has
  Mask filtered_;
};

GrammarMatcher::GrammarMatcher(std::shared_ptr<const Grammar> grammar,
                               std::shared_ptr<const TokenIndex> index, std::vector<int32_t> end_tokens)
    : machine_(std::make_shared<Machine>(std::move(grammar), std::move(index), std::move(end_tokens))),
      state_(machine_->states.start(machine_->grammar->start)) {}

// Copies keep the old machine, in which their states have a meaning.
void GrammarMatcher::start_afresh() {
  auto fresh = std::make_shared<Machine>(machine_->grammar, machine_->index, machine_->end_tokens);
  state_ = fresh->states.adopt(machine_->states, state_);
  machine_ = std::move(fresh);
}

const std::vector<uint32_t>& GrammarMatcher::allowed() {
  static const Mask all;
  if (was_idle_ || idle()) return all;
  const Mask& mask = grammar_mask();
  if (!distinct_) return mask;
  machine_->states.start_token();
  const Mask& filtered = machine_->without_repeats(mask, state_, *distinct_);
  if (std::ranges::all_of(filtered, std::logical_not()))
    machine_->grammar->refuse("\"uniqueItems\" or \"minProperties\" asks for more values than there are");
  return filtered;
}

const std::vector<uint32_t>& GrammarMatcher::grammar_mask() {
  if (const auto known = machine_->masks.find(state_); known != machine_->masks.end()) return known->second;
  if (machine_->states.is_full() || machine_->masks.size() >= kMaxMasks) start_afresh();
  Mask mask;
  try {
    mask = machine_->make_mask(state_);
  } catch (const Error&) {  // too much work for one token
    if (!machine_->states.follow_fewer_turns()) throw;
    start_afresh();
    return grammar_mask();
  }
  if (std::ranges::all_of(mask, std::logical_not()) && !finished())
    machine_->grammar->refuse("the model's vocabulary has no token that can continue the text");
  return machine_->masks[state_] = std::move(mask);
}

bool GrammarMatcher::allows(int32_t token) {
  const Mask& mask = allowed();
  return mask.empty() || (size_t(token) / 32 < mask.size() && (mask[token / 32] >> token % 32 & 1) != 0);
}

void GrammarMatcher::accept(int32_t token) {
  States& states = machine_->states;
  const Grammar& grammar = *machine_->grammar;
  const bool unmasked = std::exchange(was_idle_, idle()) || idle();
  const std::string_view bytes = machine_->bytes_of(token);
  if (states.can_end(state_) && std::ranges::count(machine_->end_tokens, token) > 0) return;
  states.start_token();
  States::Id state = bytes.empty() && !unmasked ? States::kDead : states.next(state_, bytes);
  Distinct distinct = distinct_ && state != States::kDead ? *distinct_ : Distinct();
  if (state != States::kDead && !distinct.put(states, state_, bytes)) state = States::kDead;
  distinct.settle();
  // A call's marker was followed by something else, as in "<tool_call> is a tag".
  if (state == States::kDead && unmasked) state = states.next(states.start(grammar.resume), bytes);
  if (state == States::kDead && unmasked) state = states.start(grammar.resume);
  if (state == States::kDead) grammar.refuse(formatted("token {} is not allowed here", token));
  state_ = state;
  distinct_ = distinct.is_active() ? std::make_shared<Distinct>(std::move(distinct)) : nullptr;
}

bool GrammarMatcher::finished() const { return !machine_->states.can_go_on(state_); }
bool GrammarMatcher::idle() const { return machine_->states.is_idle(state_); }

}  // namespace plancha::text
