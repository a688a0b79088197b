// OpenAI's /v1/chat/completions.
#include "server/choices.h"
#include "server/logprobs.h"
#include "server/options.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

/// A list of names or of tools, or OpenAI's object with such a list and a mode.
void read_allowed_tools(const Field& allowed, Conversation& conversation) {
  if (!allowed.is_list() && allowed["mode"]) {
    conversation.tool_choice = allowed["mode"].text();
    if (conversation.tool_choice != "auto" && conversation.tool_choice != "required")
      allowed["mode"].refuse("must be 'auto' or 'required'");
  }
  conversation.allowed_tools.emplace();
  for (const Field& tool : (allowed.is_list() ? allowed : allowed["tools"]).list(kMaxInputs))
    conversation.allowed_tools->push_back((tool.is_text() ? tool : tool["function"]["name"]).text());
}

class ChatWriter : public ChoiceWriter {
 public:
  using ChoiceWriter::ChoiceWriter;

 private:
  void describe(const Completion& piece, bool first, Json& choice) override {
    choice[streamed_ ? "delta" : "message"] = message(piece, first);
    choice["logprobs"] =
        logprobs_ ? Json{{"content", logprob_list(piece.logprobs, tokenizer_)}, {"refusal", nullptr}}
                  : Json();
  }

  Json message(const Reply& piece, bool first) const {
    Json json = Json::object();
    if (first) json["role"] = "assistant";
    if (first || !piece.content.empty())
      json["content"] = piece.content.empty() && !piece.tool_calls.empty() ? Json() : Json(piece.content);
    if (!piece.reasoning.empty()) json["reasoning_content"] = piece.reasoning;
    for (const ToolCall& call : piece.tool_calls) {
      Json& entry = json["tool_calls"].emplace_back();
      if (streamed_) entry["index"] = call.index;
      if (!call.id.empty()) {
        entry["id"] = call.id;
        entry["type"] = "function";
        entry["function"]["name"] = call.name;
      }
      entry["function"]["arguments"] = call.arguments;
    }
    return json;
  }
};

}  // namespace

Conversation read_conversation(const Body& body, const LLM& llm) {
  refuse_unsupported(body.root(), Fields::kChat);
  if (!body["messages"].is_list()) body["messages"].refuse("must be a list of messages");
  check_length(body["messages"], llm);
  Conversation conversation{.messages = body["messages"].json(),
                            .tools = body["tools"].json(),
                            .variables = template_variables(body, body["reasoning_effort"]),
                            .parallel_tool_calls = body["parallel_tool_calls"].flag(true),
                            .continue_final_message = body["continue_final_message"].flag()};
  const bool continues = conversation.continue_final_message;
  if (body["add_generation_prompt"].flag(!continues) == continues)
    body["add_generation_prompt"].refuse("must be the opposite of 'continue_final_message'");
  if (const Field choice = body["tool_choice"]; choice.is_text()) {
    conversation.tool_choice = choice.text();
  } else if (choice["allowed_tools"]) {
    read_allowed_tools(choice["allowed_tools"], conversation);
  } else if (choice) {
    conversation.tool_choice = choice["function"]["name"].text();
  }
  if (body["allowed_tools"]) read_allowed_tools(body["allowed_tools"], conversation);
  return conversation;
}

Response chat_completions(const Call& call) {
  const Body body(call.request);
  GenerationRequest request(call, body);
  request.options = read_options(body.root());
  request.options.logprobs = read_logprobs(body);
  request.prompt = read_conversation(body, request.llm);
  const auto writer = std::make_shared<ChatWriter>(
      body, request, "chatcmpl-", request.streamed ? "chat.completion.chunk" : "chat.completion");
  return generate(call, std::move(request), writer);
}

}  // namespace plancha::server
