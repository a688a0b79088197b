#include "text/chat/history.h"

#include <algorithm>

#include "text/chat/jinja/json.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/tools.h"

namespace plancha::text {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;

Value field(const Value& object, const char* name) { return object.dict().get(name); }

Value with_field(const Value& object, const char* name, Value value) {
  Dict changed = object.dict();
  changed.set(name, std::move(value));
  return changed;
}

Value plain_message(const Value& role, std::string content) {
  return with_field(with_field(Dict(), "role", role), "content", std::move(content));
}

std::string paragraphs(const std::string& first, const std::string& second) {
  return first.empty() || second.empty() ? first + second : first + "\n\n" + second;
}

std::string written_arguments(const Value& arguments, const Notation& notation) {
  if (notation.kind != Notation::Kind::kPython) return jinja::to_json(arguments);
  std::vector<std::string> parts;
  for (const auto& [key, value] : arguments.dict().entries())
    parts.push_back(key.text() + "=" + (value.is_text() ? jinja::to_json(value) : value.repr()));
  return "(" + join(parts, ", ") + ")";
}

/// A message's calls become the end of its content.
Value with_calls_as_text(const Value& message, const CallSyntax& syntax) {
  std::string text = field(message, "content").text();
  if (!text.empty()) text += '\n';
  for (size_t index = 0; const Value& call : field(message, "tool_calls").elements()) {
    const Value function = field(call, "function");
    for (const char sign : index++ == 0 ? syntax.written.call : syntax.written.next) {
      text += sign == '$'   ? field(function, "name").text()
              : sign == '@' ? written_arguments(field(function, "arguments"), syntax.notation)
                            : std::string(1, sign);
    }
  }
  return plain_message(field(message, "role"), text + syntax.written.close);
}

Value short_id(const Value& id) { return jinja::slice("000000000" + id.str(), -9, nullptr, nullptr); }

Value fit_call(const Value& call, const CallSyntax& syntax) {
  Value arguments = field(field(call, "function"), "arguments");
  // Those of a reply that was cut short are no JSON, and the other notations have no way to write that.
  if (!arguments.is(jinja::Type::kDict) && syntax.notation.kind != Notation::Kind::kJson)
    arguments = with_field(Dict(), "arguments", arguments);
  if ((syntax.needs & CallSyntax::kTextArguments) != 0 && !arguments.is_text())
    arguments = jinja::to_json(arguments);
  const Value fitted =
      with_field(call, "function", with_field(field(call, "function"), "arguments", arguments));
  return (syntax.needs & CallSyntax::kShortIds) != 0 ? with_field(fitted, "id", short_id(field(call, "id")))
                                                     : fitted;
}

Value fit_message(Value message, const CallSyntax& syntax, bool writes_calls) {
  if ((syntax.needs & CallSyntax::kShortIds) != 0 && field(message, "role") == "tool")
    return with_field(message, "tool_call_id", short_id(field(message, "tool_call_id")));
  if (!field(message, "tool_calls").truth()) return message;
  List calls;
  for (const Value& call : field(message, "tool_calls").elements()) calls.push_back(fit_call(call, syntax));
  message = with_field(message, "tool_calls", std::move(calls));
  if (const Value thinking = field(message, "thinking");
      thinking.truth() && (syntax.needs & CallSyntax::kOnlyThinking) != 0) {
    message = with_field(message, "thinking", paragraphs(thinking.str(), field(message, "content").text()));
    message = with_field(message, "content", "");
  }
  return writes_calls || syntax.written.call.empty() ? message : with_calls_as_text(message, syntax);
}

/// Each call gets the result with its id, or else the next.
List with_one_call_a_turn(const List& messages) {
  List result;
  for (auto message = messages.begin(); message != messages.end();) {
    const Value& turn = *message++;
    const List calls = field(turn, "tool_calls").elements();
    if (calls.size() < 2) {
      result.push_back(turn);
      continue;
    }
    List results;
    while (message != messages.end() && field(*message, "role") == "tool") results.push_back(*message++);
    for (const Value& call : calls) {
      const Value own = &call == calls.data() ? turn : plain_message(field(turn, "role"), "");
      result.push_back(with_field(own, "tool_calls", List{call}));
      jinja::spend(results.size());
      auto found = std::ranges::find(results, field(call, "id"),
                                     [](const Value& it) { return field(it, "tool_call_id"); });
      if (found == results.end()) found = results.begin();
      if (found == results.end()) continue;
      result.push_back(*found);
      results.erase(found);
    }
    result.insert(result.end(), results.begin(), results.end());
  }
  return result;
}

std::string describe_tools(const List& tools) {
  std::string text = "These functions are available:\n<tools>\n";
  for (const Value& tool : tools) text += jinja::to_json(tool) + "\n";
  return text +
         "</tools>\nTo call one, reply with:\n<tool_call>\n{\"name\": NAME, \"arguments\": "
         "{...}}\n</tool_call>";
}

}  // namespace

List fit_history(List messages, const List& tools, const CallSyntax& syntax, bool writes_calls) {
  for (Value& message : messages) message = fit_message(message, syntax, writes_calls);
  if ((syntax.needs & CallSyntax::kToolsInSystem) != 0 && !tools.empty()) {
    List functions;
    for (const Value& tool : tools) functions.push_back(function_of(tool));
    if (field(messages[0], "role") != "system")
      messages.insert(messages.begin(), plain_message("system", ""));
    messages[0] = with_field(messages[0], "tools", jinja::to_json(functions));
  }
  return (syntax.needs & CallSyntax::kOneCallATurn) != 0 ? with_one_call_a_turn(messages) : messages;
}

List with_tools_as_text(const List& messages, const List& tools) {
  List result;
  auto message = messages.begin();
  if (!tools.empty()) {
    const std::string system = field(*message, "role") == "system" ? field(*message++, "content").text() : "";
    result.push_back(plain_message("system", paragraphs(system, describe_tools(tools))));
  }
  while (message != messages.end()) {
    std::vector<std::string> responses;
    while (message != messages.end() && field(*message, "role") == "tool")
      responses.push_back("<tool_response>\n" + field(*message++, "content").text() + "\n</tool_response>");
    result.push_back(responses.empty() ? fit_message(*message++, hermes_syntax(), false)
                                       : plain_message("user", join(responses, "\n")));
  }
  return result;
}

List without_system(List messages) {
  const bool has_user = messages.size() > 1 && field(messages[1], "role") == "user";
  const std::string request = has_user ? field(messages[1], "content").text() : "";
  messages[has_user] = plain_message("user", paragraphs(field(messages[0], "content").text(), request));
  if (has_user) messages.erase(messages.begin());
  return messages;
}

}  // namespace plancha::text
