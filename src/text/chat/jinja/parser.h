#pragma once

#include "text/chat/jinja/value.h"

namespace plancha::jinja {

struct Node {
  /// Each with its children.
  enum Kind {
    kLiteral,
    kName,
    kAttribute,    // object
    kItem,         // object, key
    kSlice,        // object, start, stop, step
    kCall,         // function, arguments
    kFilter,       // input, arguments
    kTest,         // input, arguments
    kKeyword,      // value: a named argument, a parameter's default, or a comparison's right side
    kList,         // elements
    kTuple,        // elements
    kDict,         // key, value, key, value
    kNot,          // operand
    kAnd,          // left, right
    kOr,           // left, right
    kSign,         // operand
    kArithmetic,   // left, right
    kComparison,   // left, a kKeyword for each operator
    kConditional,  // condition, value if true, value if false
    kCapture,      // body, whose output is the value
    kMacro,        // body, a kName or kKeyword for each parameter

    kBody,    // statements
    kOutput,  // value
    kIf,      // condition, body, condition, body
    kFor,     // target, iterable, condition, body, body if empty
    kSet,     // target, value
    kBreak,
    kContinue,
  };
  Kind kind;
  int line = 0;
  int height = 1;
  std::string name;  // or the operator
  Value value;       // the literal, or an attribute's or argument's name
  std::vector<Node> children;
};

/// A template's body. `line` follows the work, for errors.
Node parse(std::string_view source, int& line);

}  // namespace plancha::jinja
