#include "text/chat/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>

#include "text/chat/jinja/value.h"

namespace plancha::jinja {
namespace {

bool starts_character(char byte) { return (byte & 0xc0) != 0x80; }

bool in_categories(int32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(code);
  return category >= first && category <= last;
}

bool is_cased(int32_t code) { return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT); }

bool is_stripped(std::string_view character, std::optional<std::string_view> characters) {
  return characters ? find(*characters, character) != kNowhere : is_space(code_point(character));
}

bool is_line_break(int32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 || code == 0x2028 ||
         code == 0x2029;
}

enum class Case { kLower, kUpper, kTitle };

/// `choose` gives each character's case from the character before it, which is -1 for the first.
std::string change_case(std::string_view text, Case (*choose)(int32_t)) {
  std::string out;
  for (int32_t before = -1; !text.empty();) {
    const int32_t code = code_point(take_character(text));
    const Case wanted = choose(before);
    if (wanted != Case::kLower) {
      // A small letter with no single capital, such as ß, folds to the letters that spell it.
      std::array<int32_t, 4> letters{code};
      const bool small = utf8proc_category(code) == UTF8PROC_CATEGORY_LL;
      const auto count =
          small ? utf8proc_decompose_char(code, letters.data(), 4, UTF8PROC_CASEFOLD, nullptr) : 1;
      if (count == 1) letters[0] = code;
      for (int i = 0; i < count; ++i) {
        const int32_t titled = i == 0 ? utf8proc_totitle(letters[i]) : letters[i];
        append_code_point(out, wanted == Case::kUpper ? utf8proc_toupper(letters[i]) : titled);
      }
    } else if (code == U'İ') {
      out += "i\u0307";
    } else if (code == U'Σ' && is_cased(before) && (text.empty() || !is_cased(code_point(text)))) {
      out += "ς";
    } else {
      append_code_point(out, utf8proc_tolower(code));
    }
    before = code;
  }
  return out;
}

std::vector<std::string_view> split_at_space(std::string_view text, int64_t limit) {
  std::vector<std::string_view> parts;
  while (!(text = strip_left(text)).empty()) {
    std::string_view rest = limit-- == 0 ? "" : text;
    while (!rest.empty() && !is_space(code_point(rest))) take_character(rest);
    spend(8);
    parts.push_back(text.substr(0, text.size() - rest.size()));
    text = rest;
  }
  return parts;
}

}  // namespace

size_t character_count(std::string_view text) { return std::ranges::count_if(text, starts_character); }

size_t character_offset(std::string_view text, size_t index) {
  for (size_t offset = 0; offset < text.size(); ++offset) {
    if (starts_character(text[offset]) && index-- == 0) return offset;
  }
  return text.size();
}

std::string_view take_character(std::string_view& text) {
  // Work by the character is far slower than copying, so about one in four costs a step.
  if (text.size() % 8 < 2) spend(1);
  size_t size = 1;
  while (size < text.size() && !starts_character(text[size])) ++size;
  const std::string_view character = text.substr(0, size);
  text.remove_prefix(size);
  return character;
}

int32_t code_point(std::string_view character) {
  int32_t code = -1;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(character.data()), std::ssize(character), &code);
  return code;
}

void append_code_point(std::string& text, int32_t code) {
  if (!utf8proc_codepoint_valid(code)) raise("U+{:04X} is not a character", code);
  std::array<uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data()));
}

std::string_view strip_left(std::string_view text, std::optional<std::string_view> characters) {
  for (std::string_view rest = text; !rest.empty() && is_stripped(take_character(rest), characters);) {
    text = rest;
  }
  return text;
}

std::string_view strip_right(std::string_view text, std::optional<std::string_view> characters) {
  while (!text.empty()) {
    size_t last = text.size() - 1;
    while (last > 0 && !starts_character(text[last])) --last;
    if (!is_stripped(text.substr(last), characters)) break;
    spend(1);
    text = text.substr(0, last);
  }
  return text;
}

size_t find(std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  if (text.empty()) return kNowhere;
  const auto* found = static_cast<const char*>(memmem(text.data(), text.size(), part.data(), part.size()));
  spend_bytes(found != nullptr ? found - text.data() : text.size());
  return found != nullptr ? found - text.data() : kNowhere;
}

std::vector<std::string_view> split(std::string_view text, std::optional<std::string_view> separator,
                                    int64_t limit) {
  if (!separator) return split_at_space(text, std::max<int64_t>(limit, -1));
  if (separator->empty()) raise("cannot split at an empty separator");
  std::vector<std::string_view> parts;
  for (size_t end = 0; std::ssize(parts) != limit && (end = find(text, *separator)) != kNowhere;) {
    spend(8);
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + separator->size());
  }
  parts.push_back(text);
  return parts;
}

std::vector<std::string_view> split_lines(std::string_view text, bool keep_ends) {
  std::vector<std::string_view> lines;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t length = text.size() - rest.size();
    const int32_t code = code_point(take_character(rest));
    if (!is_line_break(code)) continue;
    if (code == '\r' && rest.starts_with('\n')) rest.remove_prefix(1);
    spend(8);
    lines.push_back(text.substr(0, keep_ends ? text.size() - rest.size() : length));
    text = rest;
  }
  if (!text.empty()) lines.push_back(text);
  return lines;
}

std::string replace(std::string_view text, std::string_view from, std::string_view to, int64_t limit) {
  std::string out;
  for (int64_t done = 0; done != limit; ++done) {
    // An empty pattern is found before each character, and after the last.
    const size_t place = !from.empty() || done == 0 ? find(text, from)
                         : text.empty()             ? kNowhere
                                                    : character_offset(text, 1);
    if (place == kNowhere) break;
    spend(1);
    check_text_size(out.append(text.substr(0, place)).append(to).size());
    text.remove_prefix(place + from.size());
  }
  return out.append(text);
}

std::string lower(std::string_view text) {
  return change_case(text, [](int32_t) { return Case::kLower; });
}

std::string upper(std::string_view text) {
  return change_case(text, [](int32_t) { return Case::kUpper; });
}

std::string capitalize(std::string_view text) {
  return change_case(text, [](int32_t before) { return before < 0 ? Case::kTitle : Case::kLower; });
}

std::string title(std::string_view text, bool as_filter) {
  if (!as_filter) {
    return change_case(text, [](int32_t before) { return is_cased(before) ? Case::kLower : Case::kTitle; });
  }
  return change_case(text, [](int32_t before) {
    const bool starts =
        before < 0 || is_space(before) || std::u32string_view(U"-({[<").find(before) != kNowhere;
    return starts ? Case::kUpper : Case::kLower;
  });
}

bool is_space(int32_t code) {
  return code == '\t' || code == 0x1f || is_line_break(code) ||
         utf8proc_category(code) == UTF8PROC_CATEGORY_ZS;
}

bool is_letter(int32_t code) { return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }

bool is_digit(int32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_ND; }

std::string escape_html(std::string_view text) {
  const std::string tags = replace(replace(replace(text, "&", "&amp;"), "<", "&lt;"), ">", "&gt;");
  return replace(replace(tags, "'", "&#39;"), "\"", "&#34;");
}

std::string text_repr(std::string_view text) {
  const char quote = text.find('\'') != kNowhere && text.find('"') == kNowhere ? '"' : '\'';
  std::string out(1, quote);
  while (!text.empty()) {
    const std::string_view character = take_character(text);
    const int32_t code = code_point(character);
    if (code == quote || code == '\\') {
      out.append("\\").append(character);
    } else if (code == '\n' || code == '\r' || code == '\t') {
      out += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else if (code == ' ' || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO)) {
      out += character;
    } else {
      const int digits = code < 0x100 ? 2 : code < 0x10000 ? 4 : 8;
      out += formatted("\\{}{:0{}x}", "xuU"[digits / 4], code, digits);
    }
  }
  return out + quote;
}

std::string float_repr(double number) {
  if (std::isnan(number)) return "nan";
  // The fewest digits that read back, with an exponent only where Python has one.
  const double size = std::abs(number);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 32> digits{};
  const auto style = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string shortest(digits.data(),
                             std::to_chars(digits.data(), digits.data() + digits.size(), number, style).ptr);
  return shortest.find_first_of(".ei") == kNowhere ? shortest + ".0" : shortest;
}

}  // namespace plancha::jinja
