#include <algorithm>

#include "base/arithmetic.h"
#include "text/grammar.h"
#include "text/grammar/characters.h"
#include "text/grammar/states.h"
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

/// Whole characters that a JSON string holds as they are.
bool is_plain(std::string_view bytes) {
  return std::ranges::all_of(bytes, [](uint8_t byte) { return byte >= 0x80 || is_plain_ascii(byte); }) &&
         is_utf8(bytes) && count_characters(bytes) <= kLongestPlain;
}

}  // namespace

struct TokenIndex {
  std::vector<std::string> bytes;  // empty for special tokens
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
    if (!tokenizer.is_special(token)) index->bytes[token] = tokenizer.token_bytes(token);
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

class GrammarMatcher::Machine {
 public:
  Machine(std::shared_ptr<const Grammar> grammar, std::shared_ptr<const TokenIndex> index,
          std::vector<int32_t> end_tokens)
      : grammar_(std::move(grammar)),
        index_(std::move(index)),
        end_tokens_(std::move(end_tokens)),
        states_(*grammar_),
        state_(states_.start()) {
    std::erase_if(end_tokens_,
                  [&](int32_t token) { return token < 0 || token >= std::ssize(index_->bytes); });
  }

  const Mask& allowed() {
    if (const auto known = masks_.find(state_); known != masks_.end()) return known->second;
    if (states_.is_full() || masks_.size() >= kMaxMasks) forget();
    Mask mask = continuations();
    for (const int32_t token : end_tokens_) {
      allow(mask, token);
      if (!states_.can_end(state_)) mask[token / 32] ^= 1U << token % 32;
    }
    if (std::ranges::all_of(mask, std::logical_not()) && !finished()) {
      grammar_->refuse("the model's vocabulary has no token that can continue the text");
    }
    return masks_[state_] = std::move(mask);
  }

  void accept(int32_t token) {
    if (states_.can_end(state_) && std::ranges::count(end_tokens_, token) > 0) return;
    const std::string_view bytes =
        token >= 0 && token < std::ssize(index_->bytes) ? std::string_view(index_->bytes[token]) : "";
    states_.start_token();
    States::Id state = bytes.empty() ? States::kDead : state_;
    for (const char byte : bytes) state = states_.next(state, byte);
    if (state == States::kDead) grammar_->refuse(formatted("token {} is not allowed here", token));
    state_ = state;
  }

  bool finished() const { return !states_.can_go_on(state_); }

 private:
  void forget() {
    masks_.clear();
    state_ = states_.keep_only(state_);
  }

  Mask continuations() try {
    states_.start_token();
    const auto [room, outside_text] = states_.split_text(state_);
    Mask mask = index_->plain_up_to[std::min<size_t>(room, kLongestPlain)];
    if (size_t(room) < kLongestPlain) walk(index_->plain, Trie::kRoot, outside_text, mask);
    walk(index_->others, Trie::kRoot, state_, mask);
    return mask;
  } catch (const Error&) {  // too much work for one token
    if (!states_.follow_fewer_turns()) throw;
    forget();
    return continuations();
  }

  void walk(const Trie& trie, Trie::Node node, States::Id state, Mask& mask) {
    for (Trie::Node child = trie.first_child(node), end = trie.end_child(node); child < end; ++child) {
      const States::Id next = states_.next(state, trie.label(child));
      if (next == States::kDead) continue;
      for (const int32_t token : trie.values(child)) allow(mask, token);
      walk(trie, child, next, mask);
    }
  }

  std::shared_ptr<const Grammar> grammar_;
  std::shared_ptr<const TokenIndex> index_;
  std::vector<int32_t> end_tokens_;
  States states_;
  States::Id state_;
  std::unordered_map<States::Id, Mask> masks_;
};

GrammarMatcher::GrammarMatcher(std::shared_ptr<const Grammar> grammar,
                               std::shared_ptr<const TokenIndex> index, std::vector<int32_t> end_tokens)
    : machine_(std::make_unique<Machine>(std::move(grammar), std::move(index), std::move(end_tokens))) {}
GrammarMatcher::GrammarMatcher(GrammarMatcher&&) noexcept = default;
GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher&&) noexcept = default;
GrammarMatcher::~GrammarMatcher() = default;

const std::vector<uint32_t>& GrammarMatcher::allowed() { return machine_->allowed(); }
void GrammarMatcher::accept(int32_t token) { machine_->accept(token); }
bool GrammarMatcher::finished() const { return machine_->finished(); }

}  // namespace plancha::text
