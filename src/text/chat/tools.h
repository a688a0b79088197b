#pragma once

#include "text/chat/jinja/value.h"
#include "text/chat/reply_parser.h"

namespace plancha::text {

/// The prompt ends with `opening`, and the model writes the rest of the call under `schema`.
struct ForcedCall {
  std::string opening, schema;
};

/// A request's tools, checked, with its tool_choice.
class Tools {
 public:
  Tools(const jinja::Value& tools, const Conversation& conversation);

  /// Those that the model is told of.
  const jinja::List& offered() const { return offered_; }
  std::optional<ForcedCall> forced_call(ToolSyntax syntax) const;

 private:
  jinja::List offered_;
  jinja::List forced_;  // the functions of which one must be called
};

}  // namespace plancha::text
