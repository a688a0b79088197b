#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

namespace plancha::text {
namespace {

// GPT-2's alphabet: a printable Latin-1 byte is itself, and the other 68 count up from U+0100.
struct ByteAlphabet {
  std::array<char16_t, 256> characters{};
  std::array<int16_t, 256 + 68> bytes{};

  constexpr ByteAlphabet() {
    bytes.fill(-1);
    char16_t spare = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
      characters[byte] = printable ? char16_t(byte) : spare++;
      bytes[characters[byte]] = int16_t(byte);
    }
  }
};
constexpr ByteAlphabet kAlphabet;

// Hugging Face's tables are those of Unicode 8, since when these few characters have changed category.
utf8proc_category_t category_of(char32_t character) {
  if (character == 0x166d || character == 0x111c9) return UTF8PROC_CATEGORY_PO;
  if (character == 0x1734) return UTF8PROC_CATEGORY_MN;
  if (character == 0x1885 || character == 0x1886) return UTF8PROC_CATEGORY_LO;
  if (character == 0x1cf2 || character == 0x1cf3 || character == 0xa9bd) return UTF8PROC_CATEGORY_MC;
  return utf8proc_category(int32_t(character));
}

bool in_categories(char32_t character, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = category_of(character);
  return category >= first && category <= last;
}

}  // namespace

size_t valid_lead(std::string_view bytes) {
  const auto lead = uint8_t(bytes[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  // The second byte rules out overlong forms, surrogates, and values past U+10FFFF.
  const int low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  const int high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  if (bytes.size() < 2 || uint8_t(bytes[1]) < low || uint8_t(bytes[1]) > high) return 1;
  size_t size = 2;
  while (size < std::min(bytes.size(), character_size(bytes[0])) && is_continuation(bytes[size])) ++size;
  return size;
}

bool is_utf8(std::string_view bytes) {
  for (size_t at = 0; at < bytes.size(); at += character_size(bytes[at])) {
    if (uint8_t(bytes[at]) >= 0x80 && valid_lead(bytes.substr(at)) != character_size(bytes[at])) return false;
  }
  return true;
}

size_t count_characters(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation);
}

void append_character(std::string& text, char32_t character) {
  if (character < 0x80) return text.push_back(char(character));
  std::array<uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(int32_t(character), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

bool is_space(char32_t character) {
  if (character < 0x80) return character == ' ' || (character >= '\t' && character <= '\r');
  return character == 0x85 || in_categories(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

size_t leading_space(std::string_view text) {
  size_t size = 0;
  for (size_t at = 0; at < text.size() && is_space(next_character(text, at));) size = at;
  return size;
}

size_t trailing_space(std::string_view text) {
  size_t size = 0;
  for (size_t at = text.size(); at > 0 && is_space(previous_character(text, at));) size = text.size() - at;
  return size;
}

bool is_number(char32_t character) {
  if (character < 0x80) return character >= '0' && character <= '9';
  return in_categories(character, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool is_punctuation(char32_t character) {
  if (character >= 0x80) return in_categories(character, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
  const bool letter = (character | 0x20) >= 'a' && (character | 0x20) <= 'z';
  return character > ' ' && character < 0x7f && !letter && !is_number(character);
}

bool is_mark(char32_t character) {
  if (character == 0x1885 || character == 0x1886) return true;  // this one table of theirs is Unicode 9's
  return in_categories(character, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME);
}
bool is_accent(char32_t character) { return category_of(character) == UTF8PROC_CATEGORY_MN; }
bool is_control(char32_t character) {
  return in_categories(character, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO);
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string out;
  for (size_t at = 0; (at = text.find(from)) != std::string_view::npos;) {
    out.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  out.append(text);
  return out;
}

void spell_bytes(std::string_view bytes, std::string& out) {
  for (const char byte : bytes) {
    const char16_t character = kAlphabet.characters[uint8_t(byte)];
    if (character >= 0x80) out += char(0xc0 | character >> 6);
    out += char(character < 0x80 ? character : 0x80 | (character & 0x3f));
  }
}

std::string unspell_bytes(std::string_view token) {
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    const char32_t character = next_character(token, at);
    if (character >= kAlphabet.bytes.size() || kAlphabet.bytes[character] < 0) return std::string(token);
    bytes += char(kAlphabet.bytes[character]);
  }
  return bytes;
}

}  // namespace plancha::text
