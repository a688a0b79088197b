#pragma once

#include "text/grammar/states.h"
#include "text/grammar/value_reader.h"
#include "text/reply_layout.h"

namespace plancha::text {

/// Turns a call's arguments into JSON as they arrive.
class ArgumentsReader {
 public:
  /// The grammar is the reply's, and knows the tool's types.
  ArgumentsReader(const Notation& notation, const Grammar& grammar, const std::string& tool);
  static bool starts_with(const Notation& notation, char byte);

  /// Adds to `json`. Returns whether the byte was their last.
  bool put(char byte, std::string& json);

 private:
  /// A value between tags is a string unless it can be read as something else that the schema allows.
  struct BareValue {
    States states;
    States::Id state = States::kDead;
    std::string text;  // held back while it may be no string
    bool is_string = false, is_started = false, holds_line_break = false;
  };

  bool put_between_values(char byte, std::string& json);
  void put_in_key(char byte, std::string& json);
  void put_in_value(char byte, std::string& json);
  void add_to_value(char byte, std::string& json);
  void make_string(std::string& json);
  void add_to_string(char byte, std::string& json);

  const Notation& notation_;
  const Grammar& grammar_;
  const Grammar::TypedValues *typed_, *untyped_;
  ValueReader whole_;
  std::string held_;  // a key, or what may be the start of a tag
  bool in_key_ = false, has_members_ = false;
  std::optional<BareValue> value_;
};

}  // namespace plancha::text
