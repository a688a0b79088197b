#include "api/marks.h"

#include <algorithm>

namespace plancha {

// Turns are found by their special tokens, which a message's own text cannot hold.
std::vector<int> chat_marks(const text::Tokenizer& tokenizer, std::span<const int32_t> prompt,
                            std::string_view reasoning_open) {
  const std::vector<int32_t> turn_ends = tokenizer.turn_end_tokens();
  const auto ends_turn = [&](int32_t token) { return std::ranges::count(turn_ends, token) > 0; };
  const auto is_special = [&](int32_t token) { return tokenizer.is_special(token); };
  // Texts that share a turn also share the next one's opening token and role.
  const auto past_header = [&](auto after_turn) {
    const auto opening = std::find_if(after_turn, prompt.end(), is_special);
    return int(prompt.end() - opening > 2 ? opening + 2 - prompt.begin() : after_turn - prompt.begin());
  };
  const auto first = std::ranges::find_if(prompt, ends_turn);
  if (first == prompt.end()) return {};
  std::vector marks{past_header(first + 1),
                    past_header(std::find_if(prompt.rbegin(), prompt.rend(), ends_turn).base())};
  if (const auto token = tokenizer.find(reasoning_open))
    if (const auto reasoning = std::find(first, prompt.end(), *token); reasoning != prompt.end())
      marks.push_back(int(reasoning - prompt.begin()));
  return marks;
}

}  // namespace plancha
