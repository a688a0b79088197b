#pragma once

#include <map>

#include "plancha/llm.h"
#include "server/content.h"

namespace plancha::server {

/// A conversation from another API's items or blocks, in the shape that most templates accept: one system
/// message at the start, and turns that alternate.
class Transcript {
 public:
  /// A system or developer's text that comes after another's is given as the user's.
  void say(const Field& role, const Content& content);
  void say(std::string_view role, const Content& content);
  void reason(std::string_view text);
  /// `arguments` is JSON text.
  void call(const std::string& id, const std::string& name, std::string arguments);
  void answer(const std::string& id, const Content& content);

  /// Whether it ends with an assistant's text, which some APIs take as the start of the reply.
  bool is_prefilled() const;
  size_t bytes() const { return bytes_; }
  /// Its messages and images, with `instructions` at the start of the system's text.
  Conversation conversation(const LLM& llm, std::string_view instructions) const;

 private:
  struct Message {
    std::string role, reasoning, call_id;
    Content content;
    std::vector<ToolCall> calls;
  };

  Message& turn_of(std::string_view role, size_t added_bytes);

  std::vector<Message> messages_;
  std::map<std::string, std::string> names_;  // of calls, by id
  size_t bytes_ = 0;
};

/// A text, or a list of parts that `text_of` reads.
std::string joined_text(const Field& content, const std::function<std::string(const Field& part)>& text_of);

/// An element of Conversation::tools.
std::string function_tool(std::string_view name, std::string_view description, const Field& tool,
                          std::string_view parameters);

/// For APIs whose arguments are an object. Anything else that the model wrote goes under "INVALID_JSON".
std::string arguments_object(const std::string& written);

}  // namespace plancha::server
