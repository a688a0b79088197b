#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/steps.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

constexpr size_t kMaxSettingBytes = 64;

bool is_ascii(char byte) { return uint8_t(byte) < 0x80; }
int combining_class(int32_t character) { return utf8proc_get_property(character)->combining_class; }

/// The text with map(character, out) in place of each character.
template <class Map>
std::string map_characters(std::string_view text, Map map) {
  std::string out;
  out.reserve(text.size());
  for (size_t at = 0; at < text.size();) map(next_character(text, at), out);
  return out;
}

// utf8proc's own ordering of marks takes quadratic time.
void decompose(std::string_view text, bool compatible, std::vector<int32_t>& out) {
  const auto options = utf8proc_option_t(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  std::array<int32_t, 18> parts{};  // the most that a character has
  for (size_t at = 0; at < text.size();) {
    const auto character = int32_t(next_character(text, at));
    const auto count = utf8proc_decompose_char(character, parts.data(), parts.size(), options, nullptr);
    out.insert(out.end(), parts.begin(), parts.begin() + count);
  }
  for (auto first = out.begin(); (first = std::find_if(first, out.end(), combining_class)) != out.end();) {
    const auto last = std::find_if_not(first, out.end(), combining_class);
    const auto by_class = [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); };
    if (last - first > 1) std::stable_sort(first, last, by_class);
    first = last;
  }
}

std::string normal_form(std::string_view text, bool compatible, bool composed) {
  std::string out;
  std::vector<int32_t> characters;
  // ASCII never changes, but the last of a run may take an accent.
  for (auto at = text.begin(); at != text.end();) {
    auto first = std::find_if_not(at, text.end(), is_ascii);
    const auto last = std::find_if(first, text.end(), is_ascii);
    if (first != at) --first;
    out.append(at, first);
    characters.clear();
    decompose({first, last}, compatible, characters);
    // utf8proc before 2.10 drops U+11A7 after a Hangul syllable, so no part has that past its start.
    for (auto part = characters.begin(); part != characters.end();) {
      const auto end = std::find(part + 1, characters.end(), 0x11a7);
      const auto options = utf8proc_option_t(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
      const auto count = composed ? utf8proc_normalize_utf32(&*part, end - part, options) : end - part;
      std::for_each_n(part, count, [&](int32_t character) { append_character(out, character); });
      part = end;
    }
    at = last;
  }
  return out;
}

std::string without(std::string_view text, bool (*is_dropped)(char32_t)) {
  return map_characters(text, [=](char32_t character, std::string& out) {
    if (character < 0x80 || !is_dropped(character)) append_character(out, character);
  });
}

bool is_chinese(char32_t character) {
  // Hugging Face's ranges, which start Extension E at U+2B920.
  constexpr std::array<std::array<char32_t, 2>, 7> kRanges{{{0x3400, 0x4dbf},
                                                            {0x4e00, 0x9fff},
                                                            {0xf900, 0xfaff},
                                                            {0x20000, 0x2a6df},
                                                            {0x2a700, 0x2b81f},
                                                            {0x2b920, 0x2ceaf},
                                                            {0x2f800, 0x2fa1f}}};
  return std::ranges::any_of(kRanges,
                             [&](auto range) { return character >= range[0] && character <= range[1]; });
}

bool is_unclean(char32_t character) {
  if (character == '\t' || character == '\n' || character == '\r') return false;
  return character == 0xfffd || is_control(character);
}

Normalizer bert_normalizer(const Config& step) {
  const bool clean = step.get<bool>("clean_text", true),
             chinese = step.get<bool>("handle_chinese_chars", true);
  const bool lower = step.get<bool>("lowercase", true), strip = step.get<bool>("strip_accents", lower);
  return [=](std::string_view text) {
    std::string result = map_characters(text, [=](char32_t character, std::string& out) {
      if (character >= ' ' && character < 0x7f) return out.push_back(char(character));
      if (clean && is_unclean(character)) return;
      const bool alone = chinese && is_chinese(character);
      if (alone) out += ' ';
      append_character(out, clean && is_space(character) ? ' ' : character);
      if (alone) out += ' ';
    });
    if (strip && !std::ranges::all_of(result, is_ascii)) {
      result = without(normal_form(result, false, false), is_accent);
    }
    return lower ? lowercase(result) : result;
  };
}

Normalizer replacer(const Config& step) {
  return [pattern = read_pattern(step.get("pattern")),
          content = short_setting(step, "content")](std::string_view text) {
    std::string out;
    size_t done = 0;
    pattern(text, [&](size_t begin, size_t end) {
      out.append(text.substr(done, begin - done)).append(content);
      done = end;
    });
    out.append(text.substr(done));
    return out;
  };
}

Normalizer stripper(const Config& step) {
  return [left = step.get<bool>("strip_left"), right = step.get<bool>("strip_right")](std::string_view text) {
    if (left) text.remove_prefix(leading_space(text));
    if (right) text.remove_suffix(trailing_space(text));
    return std::string(text);
  };
}

}  // namespace

std::string lowercase(std::string_view text) {
  return map_characters(text, [](char32_t character, std::string& out) {
    if (character < 0x80) return out.push_back(char(character - 'A' < 26 ? character | 0x20 : character));
    append_character(out, utf8proc_tolower(int32_t(character)));
    if (character == U'İ') append_character(out, 0x307);  // the one that becomes two: it keeps its dot
  });
}

std::string short_setting(const Config& step, std::string_view key, std::string_view fallback) {
  std::string setting = step.get<std::string>(key, std::string(fallback));
  if (setting.size() > kMaxSettingBytes) step.refuse(key, formatted("is over {} bytes", kMaxSettingBytes));
  return setting;
}

void refuse_step(const Config& step) {
  step.refuse("type", formatted("{} is not supported", step.get("type").dump()), ErrorKind::kUnsupported);
}

Normalizer make_normalizer(const Config& step, std::string_view charsmap) {
  const auto type = step.get<std::string>("type");
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return [type](std::string_view text) { return normal_form(text, type[2] == 'K', type.back() == 'C'); };
  }
  if (type == "Lowercase") return lowercase;
  if (type == "StripAccents") return [](std::string_view text) { return without(text, is_mark); };
  if (type == "BertNormalizer") return bert_normalizer(step);
  if (type == "Precompiled") return charsmap_normalizer(charsmap);
  if (type == "Replace") return replacer(step);
  if (type == "Strip") return stripper(step);
  if (type == "Prepend") {
    return [prefix = short_setting(step, "prepend")](std::string_view text) {
      return text.empty() ? "" : prefix + std::string(text);
    };
  }
  refuse_step(step);
}

}  // namespace plancha::text
