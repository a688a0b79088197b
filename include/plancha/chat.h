#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plancha/image.h"

namespace plancha {

/// What a chat template is given. The JSON texts have the shapes of OpenAI's API; an empty one is absent.
struct Conversation {
  std::string messages;   // [{"role": "user", "content": "Hi"}]; content may be a list of parts
  std::string tools;      // [{"type": "function", "function": {"name": ..., "parameters": ...}}]
  std::string variables;  // more template variables, such as {"enable_thinking": false}
  /// "auto", "none", "required", or the name of the one tool that must be called.
  std::string tool_choice = "auto";
  bool parallel_tool_calls = true;  // if not, a reply's calls after the first are dropped
  std::optional<std::vector<std::string>> allowed_tools;  // the names of those to offer; by default all
  bool continue_final_message = false;  // the reply goes on from the last message's text, with no new turn
  /// One for each part {"type": "image"} in the messages, in order. An "image_url" part has a data URL
  /// instead.
  std::vector<Image> images;
};

struct ToolCall {
  int index = 0;          // its place among the reply's calls
  std::string id, name;   // when streaming, only in the call's first piece
  std::string arguments;  // JSON text
};

/// An assistant's message, or a streamed piece of one.
struct Reply {
  std::string content, reasoning;
  std::vector<ToolCall> tool_calls;

  bool empty() const { return content.empty() && reasoning.empty() && tool_calls.empty(); }
  /// Adds the piece that follows this one.
  void append(const Reply& piece) {
    content += piece.content;
    reasoning += piece.reasoning;
    for (const ToolCall& call : piece.tool_calls) {
      if (tool_calls.empty() || tool_calls.back().index != call.index) {
        tool_calls.push_back(call);
      } else {
        tool_calls.back().arguments += call.arguments;
      }
    }
  }
};

}  // namespace plancha
