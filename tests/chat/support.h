#pragma once

#include "base/strings.h"
#include "text/chat/reply_parser.h"
#include "text/chat/template.h"
#include "text/support.h"

namespace plancha::text {

// Templates that hold only the marks by which a family is known.
constexpr const char *kQwen = R"({# tools <tool_call> "arguments" <think> #})",
                     *kCoder = "{# tools <tool_call> <function= <parameter= <think> #}",
                     *kLlama = R"({# tools <|start_header_id|> "parameters": #})",
                     *kNemo = "{# tools [TOOL_CALLS] #}",
                     *kMistral = "{# tools [TOOL_CALLS] [ARGS] [THINK] #}",
                     *kGemma = "{# tools <|tool_call> <|channel>thought #}",
                     *kHarmony = "{# tools <|channel|> <|message|> #}",
                     *kMuse = "{# tools <atem:invoke <|eom|> #}", *kLfm = "{# List of tools: <|im_start|> #}",
                     *kGranite = "{# tools <|tool_call|> <|start_of_role|> <response></response> #}",
                     *kPhi = "{# tools <|tool|> <|/tool|> #}",
                     *kFunctionary1 = "{# tools <function= <|start_header_id|> #}",
                     *kFunctionary2 = "{# tools >>>all #}";

inline const std::string kHello = R"([{"role": "user", "content": "Hi"}])";
inline const std::string kTools = R"([{"type": "function", "function": {"name": "g"}},
    {"type": "function", "function": {"name": "f", "parameters": {"required": ["n"], "properties": {
        "s": {"type": "string"}, "n": {"$ref": "#/$defs/n"}, "o": {"type": "object"}, "b": {"type": "boolean"},
        "e": {"enum": ["x", "y"]}, "u": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}},
        "$defs": {"n": {"type": "integer"}}}}}])";

inline ChatTemplate template_of(const std::string& source) { return {{{"default", source}}, {}}; }

inline std::shared_ptr<const ReplyFormat> format_of(const std::string& source,
                                                    const Conversation& conversation = {kHello, kTools},
                                                    std::shared_ptr<const Grammar> answer = {}) {
  return std::make_shared<ReplyFormat>(
      template_of(source).prepare(conversation, {.constrained = answer != nullptr}).layout, answer);
}

/// "reasoning|content|name arguments|name arguments"
inline std::string parse_in_pieces(const std::shared_ptr<const ReplyFormat>& format, std::string_view text,
                                   size_t step) {
  ReplyParser parser(format);
  Reply reply;
  for (size_t i = 0; i < text.size(); i += step) reply.append(parser.feed(text.substr(i, step)));
  reply.append(parser.finish());
  EXPECT_EQ(parser.tool_calls(), std::ssize(reply.tool_calls));
  std::string summary = reply.reasoning + "|" + reply.content;
  for (int index = 0; const ToolCall& call : reply.tool_calls) {
    EXPECT_EQ(call.index, index++);
    EXPECT_EQ(call.id.size(), 9);
    summary += "|" + call.name + " " + call.arguments;
  }
  return summary;
}

inline std::string parse(const std::shared_ptr<const ReplyFormat>& format, std::string_view text) {
  const std::string whole = parse_in_pieces(format, text, text.size() + 1);
  for (const size_t step : {1, 5}) EXPECT_EQ(parse_in_pieces(format, text, step), whole) << text;
  return whole;
}

}  // namespace plancha::text
