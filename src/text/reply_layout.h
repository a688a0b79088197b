#pragma once

#include <string>
#include <string_view>
#include <vector>

// What a chat reply may consist of. The grammar that holds the model to it and the parser that reads it back
// are both made from this one description.
namespace plancha::text {

/// How a call's arguments are written.
struct Notation {
  enum class Kind {
    kJson,    // {"a": "text", "b": true}
    kPython,  // (a='text', b=True)
    kMarked,  // {a:<q>text<q>,b:true}, with nothing escaped between the quotes
    kTags,    // <p=a>text</p><p=b>true</p></f>, where only the schema tells a string from other values
  };
  Kind kind = Kind::kJson;
  std::string_view quote;                                    // of kMarked
  std::string_view key_open, key_close, value_close, close;  // of kTags
  bool own_lines = false;                                    // a line break on each side is not the value's
  bool operator==(const Notation&) const = default;
};

struct Tool {
  std::string name, schema;
  bool strict = false;  // if not, keywords that cannot be enforced are passed over
  bool operator==(const Tool&) const = default;
};

constexpr int kMaxBlanks = 32, kMaxWord = 128;

inline bool is_blank(char byte) { return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t'; }
inline bool is_word_byte(char byte) {
  return (byte >= '0' && byte <= '9') || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') || byte == '_' ||
         byte == '-' || byte == '.';
}

/// A pattern is literal text, but for these signs. It ends with literal text or with the arguments.
///   ~    up to kMaxBlanks of white space
///   %    a word
///   $    a tool's name
///   @    its arguments
///   ()   a part that may be left out; these do not nest
///   !    after literal text: from here on it is a call, and the model is held to it
struct Exit {
  std::string pattern;
  int to;  // a section
  bool operator==(const Exit&) const = default;
};

struct Section {
  enum class Kind {
    kMarkers,    // an exit must follow
    kGap,        // an exit, or else the section `otherwise`
    kReasoning,  // any text, until an exit
    kContent,    // the same
    kAnswer,     // content under the caller's grammar, to the reply's end
  };
  Kind kind = Kind::kMarkers;
  std::vector<Exit> exits;  // of two that match, the first counts
  int otherwise = 0;        // where the parser goes if none does; to the same section, it drops the text
  bool may_end = false;
  bool operator==(const Section&) const = default;
};

struct ReplyLayout {
  std::vector<Section> sections;
  int start = 0;
  /// No call and no form of answer is demanded, so the model is held to nothing until it begins a call.
  bool is_free = true;
  bool has_headers = false;  // so a reply that ends within a marker was cut short in one
  Notation notation;
  std::vector<Tool> tools;

  bool operator==(const ReplyLayout&) const = default;
  /// All the patterns and the notation's markers. A special token that occurs here is read as its text.
  std::string markers() const {
    std::string all;
    for (const Section& section : sections)
      for (const Exit& exit : section.exits) all += exit.pattern;
    if (tools.empty()) return all;
    for (const auto part : {notation.quote, notation.key_open, notation.value_close, notation.close})
      all += part;
    return all;
  }
};

}  // namespace plancha::text
