#include "server/generation_request.h"

#include "base/strings.h"

namespace plancha::server {
namespace {

constexpr int kMaxAlternatives = 20, kMaxStops = 64;
constexpr int kCompletionTokens = 16;  // OpenAI's default

std::string response_schema(const Field& format) {
  const std::string type = format ? format["type"].text() : "text";
  if (type == "text") return "";
  if (type == "json_object") return R"({"type": "object"})";
  if (type != "json_schema") format["type"].refuse("must be 'text', 'json_object' or 'json_schema'");
  const Field schema = format["json_schema"]["schema"];
  if (!schema) schema.refuse("is required");
  return schema.json();
}

GenerateOptions shared_options(const Body& body) {
  GenerateOptions options;
  if (body["stop"].is_list()) body["stop"].list(kMaxStops);
  for (const Option& option : table_of(options)) {
    if (option.is(Option::kNoField)) continue;
    body[option.name].read(option);
    for (const std::string_view name : option.fields) body[name].read(option);
  }
  std::erase(options.stop, "");
  options.n = int(body["n"].integer(1, kMaxChoices).value_or(1));
  // OpenAI's API samples by default, and several greedy choices would all be the same.
  if (options.n > 1 && !options.do_sample) options.do_sample = true;
  if (body["ignore_eos"].flag()) options.eos_token_ids.emplace();
  if (body["response_format"]) options.json_schema = response_schema(body["response_format"]);
  return options;
}

std::string template_variables(const Body& body) {
  std::string members;
  if (const Field effort = body["reasoning_effort"]) {
    members =
        formatted(R"("enable_thinking": {}, "reasoning_effort": {})", effort.text() != "none", effort.json());
  }
  if (const Field given = body["chat_template_kwargs"]; !given.keys().empty()) {
    const std::string object = given.json();
    members.append(members.empty() ? "" : ", ").append(object, 1, object.size() - 2);
  }
  return formatted("{{{}}}", members);
}

}  // namespace

GenerateOptions chat_options(const Body& body) {
  for (const char* name : {"audio", "web_search_options"}) {
    if (body[name]) body[name].refuse("is not supported");
  }
  if (body["functions"]) body["functions"].refuse("is not supported; give them as 'tools'");
  GenerateOptions options = shared_options(body);
  const int alternatives = int(body["top_logprobs"].integer(0, kMaxAlternatives).value_or(0));
  if (body["logprobs"].flag()) {
    options.logprobs = alternatives;
  } else if (alternatives > 0) {
    body["top_logprobs"].refuse("needs 'logprobs' to be true");
  }
  return options;
}

GenerateOptions completion_options(const Body& body) {
  GenerateOptions options = shared_options(body);
  if (!options.max_new_tokens) options.max_new_tokens = kCompletionTokens;
  options.logprobs = body["logprobs"].integer(0, kMaxAlternatives);
  if (body["suffix"] && !body["suffix"].text().empty()) body["suffix"].refuse("is not supported");
  if (body["best_of"].integer(1) > options.n) body["best_of"].refuse("is not supported above 'n'");
  if (options.logprobs && body["echo"].flag())
    body["echo"].refuse("is not supported together with 'logprobs'");
  return options;
}

Conversation read_conversation(const Body& body) {
  if (!body["messages"].is_list()) body["messages"].refuse("must be a list of messages");
  Conversation conversation{.messages = body["messages"].json(),
                            .tools = body["tools"].json(),
                            .variables = template_variables(body),
                            .parallel_tool_calls = body["parallel_tool_calls"].flag(true)};
  if (const Field choice = body["tool_choice"]) {
    conversation.tool_choice = choice.is_text() ? choice.text() : choice["function"]["name"].text();
  }
  return conversation;
}

}  // namespace plancha::server
