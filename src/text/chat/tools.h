#pragma once

#include "plancha/chat.h"
#include "text/chat/jinja/value.h"
#include "text/reply_layout.h"

namespace plancha::text {

/// A request's tools, checked, with its tool_choice.
struct Tools {
  Tools(const jinja::Value& tools, const Conversation& conversation);

  jinja::List offered;  // that the model is told of
  std::vector<Tool> callable;
  bool forced;  // one of them must be called
};

/// transformers also takes a function with no wrapper.
jinja::Value function_of(const jinja::Value& tool);
/// In OpenAI's shape, with a description and parameters even if they are empty.
jinja::Value whole_tool(const jinja::Value& tool);

}  // namespace plancha::text
