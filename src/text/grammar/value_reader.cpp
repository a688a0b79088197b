#include "text/grammar/value_reader.h"

#include <utility>

#include "base/strings.h"
#include "text/reply_layout.h"

namespace plancha::text {

void append_escaped(std::string& json, char byte) {
  constexpr std::string_view kEscaped = "\"\\\n\r\t", kLetters = "\"\\nrt";
  if (const size_t index = kEscaped.find(byte); index != std::string_view::npos) {
    json.append(1, '\\') += kLetters[index];
  } else if (uint8_t(byte) < ' ') {
    json += formatted("\\u{:04x}", int(byte));
  } else {
    json += byte;
  }
}

std::string json_quote(std::string_view text) {
  std::string json = "\"";
  for (const char byte : text) append_escaped(json, byte);
  return json + '"';
}

std::string ValueReader::read(std::string_view text, std::string_view marked_quote) {
  ValueReader reader(marked_quote);
  std::string json;
  for (const char byte : text) reader.put(byte, json);
  reader.end_word(json);
  return json;
}

bool ValueReader::put(char byte, std::string& json) {
  if (quote_ != 0 || in_marked_string_) {
    quote_ != 0 ? put_in_string(byte, json) : put_in_marked_string(byte, json);
    return false;
  }
  // A key may have spaces in it, and a marked quote has a plain one.
  const bool in_word = !held_.empty() && ((before_key_ && byte == ' ') || marked_quote_.starts_with(held_));
  if (in_word || !(is_blank(byte) || std::string_view("{}[](),:=\"'").contains(byte))) {
    held_ += byte;
    in_marked_string_ = held_ == marked_quote_;
    if (in_marked_string_) {
      held_.clear();
      json += '"';
    }
    return false;
  }
  end_word(json);
  switch (byte) {
    case '"':
    case '\'':
      quote_ = std::exchange(byte, '"');
      break;
    case '(':
    case '{':
    case '[':
      brackets_ += byte = byte == '[' ? '[' : '{';
      [[fallthrough]];
    case ',':
      before_key_ = brackets_.ends_with('{');
      break;
    case '=':
      json += ':';
      byte = ' ';
      [[fallthrough]];
    case ':':
      before_key_ = false;
      break;
    case ')':
    case '}':
    case ']':
      json += byte == ']' ? ']' : '}';
      before_key_ = false;
      if (!brackets_.empty()) brackets_.pop_back();
      return brackets_.empty();
  }
  json += byte;
  return false;
}

// As in Python, a backslash that starts no escape stands for itself.
void ValueReader::put_in_string(char byte, std::string& json) {
  if (std::exchange(escaped_, false)) {
    if (std::string_view("\"\\/bfnrtu").contains(byte)) {
      json.append(1, '\\') += byte;
      return;
    }
    if (byte != '\'') append_escaped(json, '\\');
    append_escaped(json, byte);
  } else if (byte == '\\') {
    escaped_ = true;
  } else if (byte == quote_) {
    quote_ = 0;
    json += '"';
  } else {
    append_escaped(json, byte);
  }
}

void ValueReader::put_in_marked_string(char byte, std::string& json) {
  for (held_ += byte; !marked_quote_.starts_with(held_); held_.erase(0, 1)) append_escaped(json, held_[0]);
  if (held_ != marked_quote_) return;
  held_.clear();
  in_marked_string_ = false;
  json += '"';
}

void ValueReader::end_word(std::string& json) {
  std::string word = std::exchange(held_, {});
  if (word.empty()) return;
  word.erase(word.find_last_not_of(' ') + 1);
  const bool is_json = word == "true" || word == "false" || word == "null" || word[0] == '-' ||
                       (word[0] >= '0' && word[0] <= '9');
  json += before_key_       ? json_quote(word)
          : is_json         ? word
          : word == "True"  ? "true"
          : word == "False" ? "false"
          : word == "None"  ? "null"
                            : json_quote(word);
}

}  // namespace plancha::text
