#pragma once

#include <string>
#include <string_view>

namespace plancha::text {

/// Turns a value in any Notation but kTags into JSON as it arrives. JSON stays as it is.
class ValueReader {
 public:
  /// `marked_quote` is Notation::quote.
  explicit ValueReader(std::string_view marked_quote) : marked_quote_(marked_quote) {}

  /// Adds to `json`. Returns whether the byte closed the outermost bracket.
  bool put(char byte, std::string& json);
  /// A whole value.
  static std::string read(std::string_view text, std::string_view marked_quote);

 private:
  void put_in_string(char byte, std::string& json);
  void put_in_marked_string(char byte, std::string& json);
  void end_word(std::string& json);

  std::string_view marked_quote_;
  std::string brackets_;  // that are open
  std::string held_;      // a word, or in a marked string what may be the start of its end
  char quote_ = 0;
  bool in_marked_string_ = false, escaped_ = false, before_key_ = false;
};

/// Appends a byte of a JSON string's text.
void append_escaped(std::string& json, char byte);
/// As a JSON string.
std::string json_quote(std::string_view text);

}  // namespace plancha::text
