#include "text/chat/template.h"

#include <algorithm>

#include "text/chat/history.h"
#include "text/chat/image_parts.h"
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
std::string render_unfinished(const std::function<std::string(jinja::Dict)>& render, jinja::Dict variables) {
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
  const std::string text = render(std::move(variables));
  const size_t end = text.rfind(mark);
  if (end == std::string::npos)
    fail(ErrorKind::kInvalidArgument, "continue_final_message is set, but the template drops that message");
  // A template that has trimmed the space after the mark would have trimmed the text too.
  const std::string kept = text.substr(0, end);
  return text[end + mark.size()] == ' ' ? kept : std::string(jinja::strip_right(kept));
}

/// Some templates open the reply's reasoning themselves or close it, and a message that is `unfinished` may
/// have opened it.
Demands::Start find_start(std::string_view prompt, const std::optional<std::string>& unfinished,
                          const ReasoningSyntax* reasoning) {
  const Demands::Start usual = unfinished ? Demands::kInContent : Demands::kAtStart;
  if (reasoning == nullptr) return usual;
  prompt = jinja::strip_right(prompt);
  if (prompt.ends_with(reasoning->open) ||
      (unfinished && unfinished->contains(reasoning->open) && !unfinished->contains(reasoning->close)))
    return Demands::kInReasoning;
  return prompt.ends_with(reasoning->close) ? Demands::kAfterReasoning : usual;
}

}  // namespace

struct ChatTemplate::Variant {
  Variant(std::string_view source, const std::map<std::string, std::string>& special_tokens)
      : program(source),
        calls(find_call_syntax(source)),
        reasoning(calls != nullptr && !calls->headers.start.empty() ? nullptr
                                                                    : find_reasoning_syntax(source)),
        knows_developer(source.contains("developer")),
        writes_calls(source.contains("tool_calls")) {
    const jinja::Budget budget;
    if (source.contains("image")) parts = {program, variables_of({}, special_tokens)};
  }
  jinja::Template program;
  const CallSyntax* calls;
  const ReasoningSyntax* reasoning;
  bool knows_developer, writes_calls;
  PartsSupport parts;
};

ChatTemplate::ChatTemplate(const std::map<std::string, std::string>& sources,
                           std::map<std::string, std::string> special_tokens)
    : special_tokens_(std::move(special_tokens)) {
  if (sources.contains("default"))
    default_ = std::make_shared<Variant>(sources.at("default"), special_tokens_);
  if (sources.contains("tool_use"))
    tool_use_ = std::make_shared<Variant>(sources.at("tool_use"), special_tokens_);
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
  return render_unfinished([&](const jinja::Dict& marked) { return program.render(marked); }, variables);
}

ChatPrompt ChatTemplate::prepare(const Conversation& conversation, const PromptStyle& style) const {
  const jinja::Budget budget;
  jinja::Dict variables = variables_of(conversation, special_tokens_, style.quote);
  Tools tools(variables.get("tools"), conversation);
  // A template for tools is of no use if we cannot read the calls that it teaches.
  const bool takes_tools = !default_ || (tool_use_ && tool_use_->calls != nullptr);
  const Variant& chosen = variant(takes_tools && variables.get("tools").truth());
  const CallSyntax& syntax = chosen.calls != nullptr ? *chosen.calls : hermes_syntax();

  std::vector<ImagePart> images;
  jinja::List messages = normalise_messages(
      variables.get("messages"), {chosen.knows_developer, style.quote, style.trust_system}, images);
  if (!images.empty() && style.image_marker.empty())
    fail(ErrorKind::kUnsupported, "'{}' is an image, and only text is supported: {}", images[0].place,
         style.no_images);
  std::optional<std::string> unfinished;
  if (conversation.continue_final_message) unfinished = messages.back().dict().get("content").text();
  jinja::List offered = quote_strings(tools.offered, style.quote).array();
  if ((syntax.needs & CallSyntax::kWholeTools) != 0)
    std::ranges::transform(offered, offered.begin(), whole_tool);
  if (chosen.calls != nullptr) {
    messages = fit_history(std::move(messages), offered, syntax, chosen.writes_calls);
  } else {
    messages = with_tools_as_text(messages, offered);
    if (!offered.empty() && !shows_system(chosen.program, variables))
      messages = without_system(std::move(messages));
  }
  variables.set("messages", std::move(messages));
  variables.set("tools", chosen.calls == nullptr || offered.empty() ? Value(nullptr) : offered);
  variables.set("add_generation_prompt", !unfinished);
  // Whoever wants only a value has seldom left tokens for reasoning, so there it must be asked for.
  if (style.constrained && offered.empty() && variables.find("enable_thinking") == nullptr)
    variables.set("enable_thinking", false);

  std::vector<size_t> order;
  const auto write = [&](jinja::Dict all) {
    all.set("messages", chosen.parts.show(all.get("messages").array(), style.image_marker, order));
    return chosen.program.render(all);
  };
  ChatPrompt prompt{.text = unfinished ? render_unfinished(write, variables) : write(variables),
                    .reasoning_open = chosen.reasoning != nullptr ? chosen.reasoning->open : "",
                    .turn_ends = syntax.turn_ends};
  for (const size_t index : order) prompt.images.push_back(std::move(images[index]));
  Demands demands{std::move(tools.callable), tools.forced, conversation.parallel_tool_calls,
                  style.constrained && !tools.forced, find_start(prompt.text, unfinished, chosen.reasoning)};
  const Value* thinks = variables.find("enable_thinking");
  if ((style.constrained || tools.forced) && chosen.reasoning != nullptr && thinks != nullptr &&
      !thinks->truth()) {
    if (demands.start == Demands::kInReasoning) prompt.text += formatted("\n{}\n\n", chosen.reasoning->close);
    demands.start = Demands::kAfterReasoning;
  }
  prompt.layout = lay_out_reply(syntax, chosen.reasoning, std::move(demands));
  return prompt;
}

}  // namespace plancha::text
