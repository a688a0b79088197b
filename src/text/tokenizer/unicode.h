#pragma once

#include <string>
#include <string_view>

// Characters in UTF-8. Unless a function says otherwise, its text must be valid.
namespace plancha::text {

/// Takes any bytes.
bool is_utf8(std::string_view bytes);

/// Takes any bytes: how many at the start can begin one character, from 0 to 4.
size_t valid_lead(std::string_view bytes);

inline bool is_continuation(char byte) { return (byte & 0xc0) == 0x80; }

inline size_t character_size(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return byte < 0x80 ? 1 : byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : 4;
}

size_t count_characters(std::string_view text);

/// Reads the character at `at`, and moves past it.
inline char32_t next_character(std::string_view text, size_t& at) {
  const size_t size = character_size(text[at]);
  if (size == 1) return char32_t(text[at++]);
  char32_t character = text[at++] & (0x7f >> size);
  for (size_t i = 1; i < size; ++i) character = character << 6 | (text[at++] & 0x3f);
  return character;
}

/// Reads the character before `at`, and moves to its start.
inline char32_t previous_character(std::string_view text, size_t& at) {
  while (is_continuation(text[--at])) {
  }
  size_t start = at;
  return next_character(text, start);
}

void append_character(std::string& text, char32_t character);

std::string lowercase(std::string_view text);

bool is_space(char32_t character);
/// How many bytes of white space a text starts or ends with.
size_t leading_space(std::string_view text);
size_t trailing_space(std::string_view text);
bool is_number(char32_t character);
/// Unicode's punctuation, and ASCII's symbols too.
bool is_punctuation(char32_t character);
bool is_mark(char32_t character);
/// A mark that takes no room of its own.
bool is_accent(char32_t character);
/// Also formatting and private-use characters.
bool is_control(char32_t character);

/// Takes any bytes.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

/// Appends the printable characters with which byte-level vocabularies spell these bytes.
void spell_bytes(std::string_view bytes, std::string& out);
/// The reverse. A token with other characters stands for itself.
std::string unspell_bytes(std::string_view token);

}  // namespace plancha::text
