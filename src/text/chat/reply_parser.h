#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "plancha/chat.h"

namespace plancha::text {

enum class ToolSyntax {
  kNone,
  kHermes,        // <tool_call>{"name": "f", "arguments": {}}</tool_call>, as Qwen writes too
  kLlama,         // {"name": "f", "parameters": {}} as the whole reply
  kMistralList,   // [TOOL_CALLS][{"name": "f", "arguments": {}}]
  kMistralNamed,  // [TOOL_CALLS]f[ARGS]{}
};

/// What comes before a reply's first call.
std::string_view call_opening(ToolSyntax syntax);
/// Whether a name can stand without quotes, as in kMistralNamed.
bool is_function_name(std::string_view name);

/// How a reply marks its reasoning and its calls.
struct ReplyFormat {
  ToolSyntax tools = ToolSyntax::kNone;
  bool parallel_calls = true;
  std::string reasoning_open, reasoning_close;  // empty if the reply has no reasoning
  std::string opening;                          // the start of the reply, which the prompt already holds

  /// Whether this special token must reach the parser as text; the others are skipped as usual.
  bool is_marker(std::string_view token) const;
};

/// Splits generated text into content, reasoning and tool calls as it arrives, in linear time. The pieces
/// join to the same reply however the text is cut. What only looks like the start of a call is content.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  /// Takes valid UTF-8, and holds back what may yet become a marker.
  Reply feed(std::string_view text);
  /// What was held back.
  Reply finish();
  /// If any, a reply that stopped by itself has the finish reason "tool_calls".
  int tool_calls() const;

 private:
  class Machine;
  std::unique_ptr<Machine> machine_;
};

}  // namespace plancha::text
