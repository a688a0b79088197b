#include "text/chat/template.h"

#include "text/chat/jinja/json.h"
#include "text/chat/jinja/strings.h"
#include "text/chat/jinja/template.h"
#include "text/chat/messages.h"
#include "text/chat/tools.h"

namespace plancha::text {
namespace {

using jinja::Type;
using jinja::Value;

/// None if the text is empty.
Value parse_field(std::string_view name, const std::string& json, Type type) {
  if (json.empty()) return nullptr;
  std::string why;
  const std::optional<Value> value = jinja::parse_json(json, &why);
  if (!value) fail(ErrorKind::kInvalidArgument, "invalid JSON in {}: {}", name, why);
  if (!value->is(type)) {
    fail(ErrorKind::kInvalidArgument, "{} must be {}", name, type == Type::kList ? "a list" : "an object");
  }
  return *value;
}

jinja::Dict variables_of(const Conversation& conversation,
                         const std::map<std::string, std::string>& special_tokens) {
  jinja::Dict variables;
  variables.set("documents", nullptr);
  for (const auto& [name, token] : special_tokens) variables.set(name, token);
  if (const Value given = parse_field("the template's variables", conversation.variables, Type::kDict);
      given.truth()) {
    for (const auto& [name, value] : given.dict().entries()) variables.set(name, value);
  }
  variables.set("messages", parse_field("'messages'", conversation.messages, Type::kList));
  variables.set("tools", parse_field("'tools'", conversation.tools, Type::kList));
  return variables;
}

ReplyFormat detect_format(std::string_view source) {
  const auto has = [&](std::string_view part) { return source.find(part) != std::string_view::npos; };
  ReplyFormat format;
  if (has("[THINK]")) format = {.reasoning_open = "[THINK]", .reasoning_close = "[/THINK]"};
  if (has("<think>") || has("</think>"))
    format = {.reasoning_open = "<think>", .reasoning_close = "</think>"};
  if (!has("tools")) return format;
  if (has("[TOOL_CALLS]")) {
    format.tools = has("[ARGS]") ? ToolSyntax::kMistralNamed : ToolSyntax::kMistralList;
  } else if (has("<tool_call>") && (has(R"("arguments")") || has(R"(\"arguments\")"))) {
    format.tools = ToolSyntax::kHermes;
  } else if (has("<|start_header_id|>") && has(R"("parameters": )")) {
    format.tools = ToolSyntax::kLlama;
  }
  return format;
}

/// Some templates open the reply's reasoning themselves. Under a schema there is no room for any.
void settle_reasoning(ChatPrompt& prompt) {
  ReplyFormat& format = prompt.format;
  const bool opened =
      !format.reasoning_open.empty() && jinja::strip_right(prompt.text).ends_with(format.reasoning_open);
  if (prompt.schema.empty()) {
    if (opened) format.opening = format.reasoning_open;
    return;
  }
  if (opened) prompt.text += "\n" + format.reasoning_close + "\n\n";
  format.reasoning_open = format.reasoning_close = "";
}

}  // namespace

struct ChatTemplate::Variant {
  explicit Variant(std::string_view source)
      : program(source),
        format(detect_format(source)),
        knows_developer(source.find("developer") != std::string_view::npos) {}
  jinja::Template program;
  ReplyFormat format;
  bool knows_developer;
};

ChatTemplate::ChatTemplate(const std::map<std::string, std::string>& sources,
                           std::map<std::string, std::string> special_tokens)
    : special_tokens_(std::move(special_tokens)) {
  if (sources.contains("default")) default_ = std::make_shared<Variant>(sources.at("default"));
  if (sources.contains("tool_use")) tool_use_ = std::make_shared<Variant>(sources.at("tool_use"));
}

const ChatTemplate::Variant& ChatTemplate::variant(bool has_tools) const {
  if (has_tools && tool_use_) return *tool_use_;
  if (!default_)
    fail(ErrorKind::kUnsupported, "the model has no chat template, so it can only continue a text");
  return *default_;
}

std::string ChatTemplate::render(const Conversation& conversation, bool add_generation_prompt) const {
  const jinja::Budget budget;
  jinja::Dict variables = variables_of(conversation, special_tokens_);
  variables.set("add_generation_prompt", add_generation_prompt);
  return variant(!conversation.tools.empty()).program.render(variables);
}

ChatPrompt ChatTemplate::prepare(const Conversation& conversation, std::string_view schema,
                                 const Quote& quote) const {
  const jinja::Budget budget;
  jinja::Dict variables = variables_of(conversation, special_tokens_);
  const Tools tools(variables.get("tools"), conversation.tool_choice);
  const Variant& chosen = variant(variables.get("tools").truth());
  const ToolSyntax native = chosen.format.tools,
                   syntax = native == ToolSyntax::kNone ? ToolSyntax::kHermes : native;

  const bool mistral = native == ToolSyntax::kMistralList || native == ToolSyntax::kMistralNamed;
  jinja::List messages =
      normalise_messages(variables.get("messages"),
                         {.knows_developer = chosen.knows_developer, .short_ids = mistral, .quote = quote});
  const Value offered = tools.offered().empty() ? nullptr : quote_strings(tools.offered(), quote);
  if (native == ToolSyntax::kNone) messages = with_tools_as_text(messages, offered);
  variables.set("messages", std::move(messages));
  variables.set("tools", native == ToolSyntax::kNone ? nullptr : offered);
  variables.set("add_generation_prompt", true);

  const std::optional<ForcedCall> forced = tools.forced_call(syntax);
  ChatPrompt prompt{.schema = forced ? forced->schema : std::string(schema), .format = chosen.format};
  if (!prompt.schema.empty() && variables.find("enable_thinking") == nullptr)
    variables.set("enable_thinking", false);
  prompt.text = chosen.program.render(variables);
  prompt.format.tools = forced || (offered.truth() && schema.empty()) ? syntax : ToolSyntax::kNone;
  prompt.format.parallel_calls = conversation.parallel_tool_calls;
  settle_reasoning(prompt);
  if (forced) {
    prompt.format.opening = forced->opening;
    prompt.text += forced->opening;
  }
  return prompt;
}

}  // namespace plancha::text
