#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/description.h"

// The stages round a tokenizer's model. Each is made from one of tokenizer.json's steps.
namespace plancha::text {

using Normalizer = std::function<std::string(std::string_view text)>;
Normalizer make_normalizer(const Config& step, std::string_view charsmap);
/// SentencePiece's table of replacements.
Normalizer charsmap_normalizer(std::string_view charsmap);

/// Words, one after the other in one string.
struct Words {
  std::string text;
  std::vector<size_t> ends;
  bool starts_text = false;  // nothing came before the first word, not even a space

  void end_word() { ends.push_back(text.size()); }

  /// Calls visit(word, whether it starts the text) for each that is not empty.
  template <class Visit>
  void for_each(Visit visit) const {
    size_t begin = 0;
    for (const size_t end : ends) {
      if (end > begin) visit(std::string_view(text.data() + begin, end - begin), starts_text && begin == 0);
      begin = end;
    }
  }
};

constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// Appends what becomes of one word.
using PreTokenizer = std::function<void(std::string_view word, bool starts_text, Words& out)>;
std::vector<PreTokenizer> make_pre_tokenizers(const Steps& steps);
/// `text` was `original_size` bytes long before it was normalised.
Words split_words(const std::vector<PreTokenizer>& stages, std::string text, bool starts_text,
                  size_t original_size);

/// Steps that each lengthen a text would together take exponential time, so this throws if they do.
void check_growth(size_t before, size_t after);

/// Rewrites one token, which need not stay valid UTF-8.
using Decoder = std::function<std::string(std::string token, bool starts_text)>;
std::vector<Decoder> make_decoders(const Steps& steps);

constexpr std::string_view kSpaceMark = "▁";

/// The mark that stands for a space, and where a text gains one.
struct Metaspace {
  explicit Metaspace(const Config& step);
  std::string mark, scheme;
};

/// Removes the space before punctuation and contractions. Each rule spans at most four bytes, from a space.
std::string clean_up_spaces(std::string text);

/// The byte that a token such as <0x0A> stands for.
std::optional<uint8_t> fallback_byte(std::string_view token);

/// A step's setting that is written into texts, and so must be short.
std::string short_setting(const Config& step, std::string_view key, std::string_view fallback = {});
[[noreturn]] void refuse_step(const Config& step);

}  // namespace plancha::text
