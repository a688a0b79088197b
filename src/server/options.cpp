#include "server/options.h"

#include "base/error.h"
#include "server/output.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

/// Each API has its own way to constrain a reply, and a request may use one.
void read_constraint(const Field& body, GenerateOptions& options) {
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

}  // namespace

GenerateOptions read_options(const Field& fields, std::string_view own) {
  refuse_unsupported(fields, Fields::kGeneration, own);
  GenerateOptions options;
  if (fields["stop"].is_list()) fields["stop"].list(kMaxStops);
  for (const Option& option : table_of(options)) {
    if (option.is(Option::kNoField)) continue;
    fields[option.name].read(option);
    for (const std::string_view name : option.fields)
      if (!has_word(own, name)) fields[name].read(option);
  }
  std::erase(options.stop, "");
  options.n = int(fields["n"].integer(1, kMaxChoices).value_or(1));
  // OpenAI's API samples by default, and several greedy choices would all be the same.
  if (options.n > 1 && !options.do_sample) options.do_sample = true;
  if (fields["best_of"].integer(1) > options.n) fields["best_of"].refuse("is not supported above 'n'");
  if (fields["ignore_eos"].flag()) options.eos_token_ids.emplace();
  read_constraint(fields, options);
  return options;
}

GenerateOptions read_single_options(const Field& fields, std::string_view own) {
  GenerateOptions options = read_options(fields, own);
  if (options.n > 1) fields["n"].refuse("must be 1, since this API has one reply to a request");
  return options;
}

std::optional<int> read_logprobs(const Body& body) {
  const int alternatives = int(body["top_logprobs"].integer(0, kMaxTopLogprobs).value_or(0));
  if (body["logprobs"].flag()) return alternatives;
  if (alternatives > 0) body["top_logprobs"].refuse("needs 'logprobs' to be true");
  return std::nullopt;
}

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

void constrain(GenerateOptions& options, const Field& field, std::string schema) {
  if (schema.empty()) return;
  if (options.constrained()) field.refuse("cannot go with another constraint on the reply");
  options.json_schema = std::move(schema);
}

std::string template_variables(const Body& body, const Field& effort, std::optional<bool> thinking) {
  if (effort && !thinking) thinking = effort.view() != "none";
  body["enable_thinking"].read(thinking);
  std::string variables = with_member("{}", "enable_thinking", thinking ? dump(*thinking) : "");
  variables = with_member(std::move(variables), "reasoning_effort", effort ? dump(effort.view()) : "");
  variables = with_member(std::move(variables), "documents", body["documents"].json());
  const Field given = body["chat_template_kwargs"];
  return given.keys().empty() ? variables : merged(std::move(variables), given.json());
}

/// A template copies its input many times, so a conversation that cannot fit is refused before that. Only an
/// assistant's text is not counted, since templates drop old reasoning.
void check_length(const Field& messages, const LLM& llm) {
  constexpr size_t kLongText = 64 << 10;
  const int context = llm.model().info().context;
  const auto require = [&](bool fits) {
    if (!fits)
      fail(ErrorKind::kInvalidArgument, "the conversation is longer than the context of {} tokens", context);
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

}  // namespace plancha::server
