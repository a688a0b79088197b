#include "server/generation_request.h"

#include "base/error.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

constexpr int kMaxAlternatives = 20, kMaxStops = 64;
constexpr int kCompletionTokens = 16;  // OpenAI's default
constexpr const char* kAnyObject = R"({"type": "object"})";

/// Empty for plain text.
std::string response_schema(const Field& format) {
  const std::string type = format ? format["type"].text() : "text";
  if (type != "text" && type != "json_object" && type != "json_schema")
    format["type"].refuse("must be 'text', 'json_object' or 'json_schema'");
  // llama.cpp and others take the schema beside the type.
  const Field schema = format["schema"] ? format["schema"] : format["json_schema"]["schema"];
  if (!schema && (type == "json_schema" || format["json_schema"])) schema.refuse("is required");
  if (schema && type == "text") schema.refuse("needs the type 'json_schema'");
  return schema ? schema.embedded_json() : type == "json_object" ? kAnyObject : "";
}

/// Each API has its own way to constrain a reply, and a request may use one.
void read_constraint(const Body& body, GenerateOptions& options) {
  const Field outputs = body["structured_outputs"];
  for (const std::string_view key : outputs.keys()) {
    const bool known = key == "json" || key == "json_object" || key == "regex" || key == "choice";
    if (!known && outputs[key] && outputs[key].json() != "false") outputs[key].refuse("is not supported");
  }
  int given = 0;
  for (const Field& field : {body["json_schema"], body["guided_json"], body["regex"], body["guided_regex"],
                             body["choices"], body["guided_choice"], outputs["regex"], outputs["choice"]})
    given += field ? 1 : 0;
  for (const std::string& schema : {response_schema(body["response_format"]), outputs["json"].embedded_json(),
                                    std::string(outputs["json_object"].flag() ? kAnyObject : "")}) {
    given += schema.empty() ? 0 : 1;
    if (!schema.empty()) options.json_schema = schema;
  }
  if (given > 1)
    fail(ErrorKind::kInvalidArgument,
         "give only one of 'response_format', 'structured_outputs' and the 'guided_' fields");
  for (const Option& option : table_of(options)) {
    if (option.name == "regex") outputs["regex"].read(option);
    if (option.name == "choices") outputs["choice"].read(option);
  }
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
  if (body["best_of"].integer(1) > options.n) body["best_of"].refuse("is not supported above 'n'");
  if (body["ignore_eos"].flag()) options.eos_token_ids.emplace();
  read_constraint(body, options);
  return options;
}

std::string template_variables(const Body& body) {
  std::vector<std::string> members;
  if (const Field effort = body["reasoning_effort"]) {
    members.push_back(formatted(R"("enable_thinking": {}, "reasoning_effort": {})", effort.text() != "none",
                                effort.json()));
  }
  if (const Field thinking = body["enable_thinking"])
    members.push_back(formatted(R"("enable_thinking": {})", thinking.flag()));
  if (body["documents"]) members.push_back(R"("documents": )" + body["documents"].json());
  if (const Field given = body["chat_template_kwargs"]; !given.keys().empty()) {
    const std::string object = given.json();
    members.push_back(object.substr(1, object.size() - 2));
  }
  return formatted("{{{}}}", join(members, ", "));
}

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

/// A template copies its input many times, so a conversation that cannot fit is refused before that. Only an
/// assistant's text is not counted, since templates drop old reasoning.
void check_length(const Field& messages, const LLM& llm) {
  constexpr size_t kLongText = 64 << 10;
  const int context = llm.model().info().context;
  const auto require = [&](bool fits) {
    if (!fits)
      fail(ErrorKind::kInvalidArgument, "'messages' is longer than the context of {} tokens", context);
  };
  require(messages.size() <= size_t(context));
  int room = context;
  const auto count = [&](const Field& text) {
    if (!text.is_text() || text.view().size() < kLongText) return;
    room -= int(llm.tokenizer().tokenize(text.view(), {}, false, room).tokens.size());
    require(room > 0);
  };
  for (const Field& message : messages.list()) {
    if (message["role"].view() == "assistant") continue;
    const Field content = message["content"];
    count(content);
    if (!content.is_list()) continue;
    for (const Field& part : content.list(context)) count(part["text"]);
  }
}

}  // namespace

GenerateOptions chat_options(const Body& body) {
  refuse_unsupported_in_chat(body);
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
  refuse_unsupported_in_completion(body);
  GenerateOptions options = shared_options(body);
  if (!options.max_new_tokens) options.max_new_tokens = kCompletionTokens;
  options.logprobs = body["logprobs"].integer(0, kMaxAlternatives);
  if (options.logprobs && body["echo"].flag())
    body["echo"].refuse("is not supported together with 'logprobs'");
  return options;
}

Conversation read_conversation(const Body& body, const LLM& llm) {
  if (!body["messages"].is_list()) body["messages"].refuse("must be a list of messages");
  check_length(body["messages"], llm);
  Conversation conversation{.messages = body["messages"].json(),
                            .tools = body["tools"].json(),
                            .variables = template_variables(body),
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

}  // namespace plancha::server
