#include <utf8proc.h>

#include <array>
#include <cstring>

#include "base/error.h"
#include "text/tokenizer/steps.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

constexpr size_t kMaxReplacementBytes = 256;

/// A 32-bit size, a darts-clone double array of that many bytes, then the replacements, each ended by 0.
class Charsmap {
 public:
  explicit Charsmap(std::string_view bytes) {
    uint32_t size = 0;
    if (bytes.size() >= 4) std::memcpy(&size, bytes.data(), 4);
    if (size == 0 || size % 4 != 0 || size > bytes.size() - 4) damaged();
    units_.resize(size / 4);
    std::memcpy(units_.data(), bytes.data() + 4, size);
    replacements_ = bytes.substr(4 + size);
    if (!is_utf8(replacements_)) damaged();
    for (int byte = 0; byte < 0x80; ++byte) {
      std::string ignored;
      stays_[byte] = !replace(std::string(1, char(byte)), ignored) && byte != '\r';
    }
  }

  // As Hugging Face has it: the shortest rule that starts a short grapheme replaces all of it, and
  // otherwise each character is looked up alone.
  std::string operator()(std::string_view text) const {
    std::string out;
    out.reserve(text.size());
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
      while (end + 1 < text.size() && stays_[uint8_t(text[end])] && uint8_t(text[end + 1]) < 0x80) ++end;
      out.append(text.substr(begin, end - begin));
      begin = end;
      end = grapheme_end(text, begin);
      if (end - begin < 6 && replace(text.substr(begin, end - begin), out)) continue;
      for (size_t at = begin; at < end; at += character_size(text[at])) {
        const std::string_view character = text.substr(at, character_size(text[at]));
        if (!replace(character, out)) out += character;
      }
    }
    return out;
  }

 private:
  [[noreturn]] static void damaged() {
    fail(ErrorKind::kBadFile, "the precompiled character map is damaged");
  }

  static size_t grapheme_end(std::string_view text, size_t at) {
    int32_t state = 0;
    for (char32_t previous = next_character(text, at); at < text.size();) {
      size_t after = at;
      const char32_t next = next_character(text, after);
      if (utf8proc_grapheme_break_stateful(int32_t(previous), int32_t(next), &state)) break;
      previous = next;
      at = after;
    }
    return at;
  }

  uint32_t unit(size_t at) const {
    if (at >= units_.size()) damaged();
    return units_[at];
  }

  static size_t offset(uint32_t unit) { return size_t(unit >> 10) << ((unit & 0x200) >> 6); }

  bool replace(std::string_view key, std::string& out) const {
    size_t at = offset(unit(0));
    for (const char byte : key) {
      at ^= uint8_t(byte);
      const uint32_t node = unit(at);
      if (byte == 0 || (node & 0x800000ff) != uint8_t(byte)) return false;
      at ^= offset(node);
      if ((node & 0x100) == 0) continue;
      const size_t start = unit(at) & 0x7fffffff;
      if (start >= replacements_.size() || is_continuation(replacements_[start])) damaged();
      const std::string_view replacement = replacements_.c_str() + start;
      if (replacement.size() > kMaxReplacementBytes) damaged();
      out += replacement;
      return true;
    }
    return false;
  }

  std::vector<uint32_t> units_;
  std::string replacements_;
  std::array<bool, 256> stays_{};  // ASCII with no rule, which before more ASCII is a grapheme by itself
};

}  // namespace

Normalizer charsmap_normalizer(std::string_view charsmap) { return Charsmap(charsmap); }

}  // namespace plancha::text
