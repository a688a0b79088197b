#pragma once

#include "plancha/model.h"
#include "plancha/tokenizer.h"

namespace plancha {

struct Message {
  std::string role, content;
};

/// What a chat template is given. JSON is in the shapes of OpenAI's chat API.
struct Chat {
  Chat() = default;
  explicit Chat(const std::vector<Message>& plain_messages);

  std::string messages;  // a JSON array
  std::string tools;     // a JSON array, or empty
  /// "auto", "none", "required", or the JSON object that names a function.
  std::string tool_choice = "auto";
  std::string template_arguments;  // a JSON object, such as {"enable_thinking": false}, or empty
};

/// Text in, text out, for decoders and encoder-decoders. A bad request throws before any work is queued.
class LLM {
 public:
  explicit LLM(const std::string& model, const LoadOptions& options = {});

  const Model& model() const;
  const Tokenizer& tokenizer() const;

  /// Continues a text as it stands.
  Completion generate(std::string_view prompt, const GenerateOptions& options = {}) const;
  Stream stream(std::span<const std::string> prompts, const GenerateOptions& options = {}) const;
  Stream stream(std::vector<Tokens> prompts, const GenerateOptions& options = {}) const;

  /// Replies through the model's chat template, with reasoning and tool calls parted from the text.
  Completion chat(const Chat& chat, const GenerateOptions& options = {}) const;
  Stream stream(const Chat& chat, const GenerateOptions& options = {}) const;
  /// The text that the template makes of a chat.
  std::string prompt(const Chat& chat) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace plancha
