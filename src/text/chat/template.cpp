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
                         const std::map<std::string, std::string>& special_tokens, const Quote& quote = {}) {
  jinja::Dict variables;
  variables.set("documents", nullptr);
  for (const auto& [name, token] : special_tokens) variables.set(name, token);
  if (const Value given = parse_field("the template's variables", conversation.variables, Type::kDict);
      given.truth()) {
    for (const auto& [name, value] : given.dict().entries())
      variables.set(name, special_tokens.contains(name.text()) ? value : quote_strings(value, quote));
  }
  variables.set("messages", tidy_messages(parse_field("'messages'", conversation.messages, Type::kList)));
  variables.set("tools", parse_field("'tools'", conversation.tools, Type::kList));
  return variables;
}

ReplyFormat detect_format(std::string_view source) {
  const auto has = [&](std::string_view part) { return source.find(part) != std::string_view::npos; };
  ReplyFormat format;
  if (has("[THINK]")) format = {.reasoning_open = "[THINK]", .reasoning_close = "[/THINK]"};
  if (has("<think>") || has("</think>"))
    format = {.reasoning_open = "<think>", .reasoning_close = "</think>"};
  if (has("<|channel>thought"))
    format = {.reasoning_open = "<|channel>thought", .reasoning_close = "<channel|>"};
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

/// Gemma 2's template refuses a system message, and some others drop it.
bool shows_system(const jinja::Template& program, jinja::Dict variables) try {
  variables.set("messages", *jinja::parse_json(R"([{"role": "system", "content": "PLANCHA_SYSTEM"},
                                                    {"role": "user", "content": "a"}])"));
  variables.set("tools", nullptr);
  return program.render(variables).contains("PLANCHA_SYSTEM");
} catch (const Error&) {
  return false;
}

/// Templates close every message. So, like transformers, mark the end of the last one's text and cut there.
std::string render_unfinished(const jinja::Template& program, jinja::Dict variables) {
  const std::string mark = "PLANCHA_FINAL_MESSAGE_END";
  jinja::List messages =
      variables.get("messages").truth() ? variables.get("messages").array() : jinja::List();
  if (messages.empty() || !messages.back().is(Type::kDict) ||
      !messages.back().dict().get("content").is_text())
    fail(ErrorKind::kInvalidArgument,
         "continue_final_message needs a last message whose content is a string");
  jinja::Dict last = messages.back().dict();
  last.set("content", last.get("content").text() + mark + " ");
  messages.back() = std::move(last);
  variables.set("messages", std::move(messages));
  const std::string text = program.render(variables);
  const size_t end = text.rfind(mark);
  if (end == std::string::npos)
    fail(ErrorKind::kInvalidArgument, "continue_final_message is set, but the template drops that message");
  // A template that has trimmed the space after the mark would have trimmed the text too.
  const std::string kept = text.substr(0, end);
  return text[end + mark.size()] == ' ' ? kept : std::string(jinja::strip_right(kept));
}

/// Some templates open the reply's reasoning themselves, and so may a message that is `unfinished`. Under a
/// grammar there is no room for any.
void settle_reasoning(ChatPrompt& prompt, std::string_view unfinished, bool constrained) {
  ReplyFormat& format = prompt.format;
  const bool opened =
      !format.reasoning_open.empty() &&
      (jinja::strip_right(prompt.text).ends_with(format.reasoning_open) ||
       (unfinished.contains(format.reasoning_open) && !unfinished.contains(format.reasoning_close)));
  if (!constrained) {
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
  const jinja::Template& program = variant(!conversation.tools.empty()).program;
  if (!conversation.continue_final_message) return program.render(variables);
  if (add_generation_prompt)
    fail(ErrorKind::kInvalidArgument, "continue_final_message and add_generation_prompt exclude each other");
  return render_unfinished(program, variables);
}

ChatPrompt ChatTemplate::prepare(const Conversation& conversation, const PromptStyle& style) const {
  const jinja::Budget budget;
  jinja::Dict variables = variables_of(conversation, special_tokens_, style.quote);
  const Tools tools(variables.get("tools"), conversation);
  const Variant& chosen = variant(variables.get("tools").truth());
  const ToolSyntax native = chosen.format.tools,
                   syntax = native == ToolSyntax::kNone ? ToolSyntax::kHermes : native;

  const bool mistral = native == ToolSyntax::kMistralList || native == ToolSyntax::kMistralNamed;
  jinja::List messages = normalise_messages(
      variables.get("messages"), {chosen.knows_developer, mistral, style.quote, style.trust_system});
  const bool continues = conversation.continue_final_message;
  const std::string unfinished = continues ? messages.back().dict().get("content").text() : "";
  const Value offered = tools.offered().empty() ? nullptr : quote_strings(tools.offered(), style.quote);
  if (native == ToolSyntax::kNone) messages = with_tools_as_text(messages, offered);
  if (native == ToolSyntax::kNone && offered.truth() && !shows_system(chosen.program, variables))
    messages = without_system(std::move(messages));
  variables.set("messages", std::move(messages));
  variables.set("tools", native == ToolSyntax::kNone ? nullptr : offered);
  variables.set("add_generation_prompt", !continues);

  const std::optional<ForcedCall> forced = tools.forced_call(syntax);
  const bool constrained = forced || style.constrained;
  if (constrained && variables.find("enable_thinking") == nullptr) variables.set("enable_thinking", false);
  ChatPrompt prompt{
      .text = continues ? render_unfinished(chosen.program, variables) : chosen.program.render(variables),
      .format = chosen.format};
  prompt.format.tools = forced || (offered.truth() && !constrained) ? syntax : ToolSyntax::kNone;
  prompt.format.parallel_calls = conversation.parallel_tool_calls;
  settle_reasoning(prompt, unfinished, constrained);
  if (forced) {
    prompt.schema = forced->schema;
    prompt.format.opening = forced->opening;
    prompt.text += forced->opening;
  }
  return prompt;
}

}  // namespace plancha::text
