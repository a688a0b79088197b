#include "text/token_places.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>

#include "text/tokenizer/unicode.h"

// The tokenizer keeps no offsets, which would slow every call. Its normalisers change only case, accents,
// spaces and the forms of characters, so a text and its tokens agree once all those are folded away.
namespace plancha::text {
namespace {

struct Folded {
  std::u32string characters;
  std::vector<TokenPlace> places;  // of the character that each came from, with its marks
};

Folded fold(std::string_view text) {
  constexpr auto kOptions = utf8proc_option_t(UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD);
  Folded folded;
  std::array<int32_t, 18> parts{};  // the most that a character has
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    const auto character = int32_t(next_character(text, at));
    const auto count = utf8proc_decompose_char(character, parts.data(), parts.size(), kOptions, nullptr);
    for (const char32_t part : std::span(parts).first(count)) {
      if (is_mark(part) && !folded.places.empty() && folded.places.back().end == start)
        folded.places.back().end = at;
      if (is_mark(part) || is_space(part) || is_control(part) || part == 0xfffd) continue;
      folded.characters += part;
      folded.places.push_back({start, at});
    }
  }
  return folded;
}

/// Where the text of an unknown token ends: it may be a whole word, or some characters of one.
size_t end_of_unknown(const Tokenizer& tokenizer, int32_t unknown, std::string_view text, size_t start) {
  constexpr size_t kLongest = 1024;
  size_t end = 0;
  for (size_t at = start;
       at < std::min(text.size(), start + kLongest) && !is_space(next_character(text, at));) {
    const auto ids = tokenizer.encode(text.substr(start, at - start), {.add_special_tokens = false}).ids;
    const auto found = std::ranges::find(ids, unknown);
    if (found != ids.end() && found + 1 != ids.end()) break;
    end = at;
  }
  return end;
}

}  // namespace

std::vector<TokenPlace> place_tokens(const Tokenizer& tokenizer, std::string_view text,
                                     std::span<const int32_t> tokens) {
  const auto& special = tokenizer.special_tokens();
  const auto unknown = special.contains("unk_token") ? tokenizer.find(special.at("unk_token")) : std::nullopt;
  const Folded source = fold(text);
  std::vector<TokenPlace> places;
  std::string partial;  // the start of a character
  size_t next = 0;      // in `source`
  for (const int32_t token : tokens) {
    const size_t done = places.empty() ? 0 : places.back().end;
    TokenPlace& place = places.emplace_back(done, done);
    if (next == source.places.size()) continue;
    const bool splits = !partial.empty();
    std::string bytes = std::exchange(partial, {}) + tokenizer.token_bytes(token);
    for (; !is_utf8(bytes); bytes.pop_back()) partial.insert(partial.begin(), bytes.back());
    const std::u32string characters = fold(bytes).characters;
    const size_t first = next;
    if (token == unknown && !std::u32string_view(source.characters).substr(next).starts_with(characters)) {
      place.unknown = true;
      const size_t end = end_of_unknown(tokenizer, token, text, source.places[next].start);
      while (next < source.places.size() && source.places[next].start < end) ++next;
    } else if (const size_t found = source.characters.find(characters, next); found != std::u32string::npos) {
      next = found + characters.size();
    }
    const size_t end = std::min(next + (partial.empty() ? 0 : 1), source.places.size());
    if (end > first) {
      place.start = source.places[first].start;
      place.end = source.places[end - 1].end;
    } else if (splits) {
      place.start = places[places.size() - 2].start;
    }
  }
  return places;
}

}  // namespace plancha::text
