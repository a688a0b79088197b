#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "base/error.h"
#include "text/tokenizer/token_table.h"
#include "text/tokenizer/trie.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

constexpr size_t kMaxRegexBytes = 8192;
constexpr size_t kStepsPerByte = 64;

std::string message_of(int code) {
  std::array<char, 256> message{};
  pcre2_get_error_message(code, reinterpret_cast<PCRE2_UCHAR*>(message.data()), message.size());
  return message.data();
}

// PCRE2 counts U+180E as a space, and marks as no part of a word; Oniguruma does the opposite.
std::string translate(std::string_view regex) {
  std::string out;
  bool in_class = false;
  for (size_t at = 0; at < regex.size(); ++at) {
    if (regex[at] != '\\' || at + 1 == regex.size()) {
      in_class = regex[at] == '[' || (in_class && regex[at] != ']');
      out += regex[at];
      continue;
    }
    const char letter = regex[++at];
    const std::string_view members = (letter | 0x20) == 's' ? R"(\t-\r\x{85}\p{Z})" : kWordCharacters;
    if (letter == 's' || letter == 'w') {
      out += in_class ? std::string(members) : formatted("[{}]", members);
    } else if (!in_class && (letter == 'S' || letter == 'W')) {
      out += formatted("[^{}]", members);
    } else {
      out.append({'\\', letter});
    }
  }
  return out;
}

void find_matches(const pcre2_code* code, std::string_view text, const Found& found) {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> limits(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!match || !limits) throw std::bad_alloc();
  // A published pattern takes a few steps a byte, however long a run is. One that backtracks is stopped.
  pcre2_set_match_limit(limits.get(), std::min<size_t>(kStepsPerByte * (text.size() + 16), UINT32_MAX));
  const size_t* bounds = pcre2_get_ovector_pointer(match.get());
  for (size_t at = 0; at < text.size();) {
    const int result = pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                                   PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY_ATSTART, match.get(), limits.get());
    if (result == PCRE2_ERROR_NOMATCH) return;
    if (result < 0) fail(ErrorKind::kUnsupported, "the tokenizer's pattern failed: {}", message_of(result));
    found(bounds[0], bounds[1]);
    at = bounds[1];
  }
}

Pattern longest_of(const std::vector<std::string>& literals) {
  std::vector<Trie::Entry> entries;
  for (const std::string& literal : literals) {
    check_token(0, literal);
    entries.push_back({literal, 0});
  }
  return [trie = Trie(std::move(entries))](std::string_view text, const Found& found) {
    for (size_t at = 0, size = 0; at < text.size(); at += std::max<size_t>(size, 1))
      if ((size = trie.longest_prefix(text.substr(at)).size) > 0) found(at, at + size);
  };
}

}  // namespace

Pattern literal_pattern(std::string_view literal) {
  if (literal.empty()) fail(ErrorKind::kBadFile, "a pattern is empty");
  return [literal = std::string(literal)](std::string_view text, const Found& found) {
    for (size_t at = 0; (at = text.find(literal, at)) != std::string_view::npos; at += literal.size()) {
      found(at, at + literal.size());
    }
  };
}

Pattern regex_pattern(std::string_view regex) {
  if (regex.size() > kMaxRegexBytes) fail(ErrorKind::kBadFile, "a pattern is over {} bytes", kMaxRegexBytes);
  const std::string source = translate(regex);
  int error = 0;
  size_t place = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &place,
                    nullptr),
      pcre2_code_free);
  if (!code) fail(ErrorKind::kUnsupported, "a pattern cannot be compiled: {}", message_of(error));
  pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);  // where this fails, matching is only slower
  return [code](std::string_view text, const Found& found) { find_matches(code.get(), text, found); };
}

Pattern read_pattern(const Config& pattern) {
  if (pattern.has("Strings")) return longest_of(pattern.get<std::vector<std::string>>("Strings"));
  return pattern.has("Regex") ? regex_pattern(pattern.get<std::string>("Regex"))
                              : literal_pattern(pattern.get<std::string>("String"));
}

Pattern character_pattern(bool (*matches)(char32_t)) {
  return [matches](std::string_view text, const Found& found) {
    for (size_t at = 0; at < text.size();) {
      const size_t begin = at;
      if (matches(next_character(text, at))) found(begin, at);
    }
  };
}

}  // namespace plancha::text
