#include "text/chat/tools.h"

#include <set>

#include "text/chat/jinja/json.h"
#include "text/chat/jinja/strings.h"

namespace plancha::text {
namespace {

using jinja::Dict;
using jinja::Type;
using jinja::Value;

/// A schema for use at `place` inside another, where its references must start from the new root.
Value moved_to(const std::string& place, const Value& schema) {
  if (schema.is(Type::kList)) {
    jinja::List list;
    for (const Value& element : schema.array()) list.push_back(moved_to(place, element));
    return list;
  }
  if (!schema.is(Type::kDict)) return schema;
  Dict dict;
  for (const auto& [key, value] : schema.dict().entries()) {
    const bool local = key == "$ref" && value.is_text() && value.text().starts_with('#');
    dict.set(key, local ? place + value.text().substr(1) : moved_to(place, value));
  }
  return dict;
}

std::string arguments_schema(const Value& function, const std::string& place) {
  const Value parameters = function.dict().get("parameters");
  if (parameters.is_nothing()) return R"({"const": {}})";
  Dict schema = moved_to(place, parameters).dict();
  schema.set("type", "object");
  return jinja::to_json(std::move(schema));
}

}  // namespace

Tools::Tools(const Value& tools, const Conversation& conversation) {
  const std::string& choice = conversation.tool_choice;
  std::set<std::string> allowed;
  if (conversation.allowed_tools)
    allowed.insert(conversation.allowed_tools->begin(), conversation.allowed_tools->end());
  std::set<std::string> unknown = allowed;
  for (size_t i = 0; tools.truth() && i < tools.length(); ++i) {
    const Value& tool = tools.array()[i];
    // transformers also takes a function with no wrapper.
    const Value function =
        tool.is(Type::kDict) && tool.dict().find("function") != nullptr ? tool.dict().get("function") : tool;
    if (!function.is(Type::kDict) || !function.dict().get("name").is_text()) {
      fail(ErrorKind::kInvalidArgument, "'tools[{}]' must be a function with a name", i);
    }
    if (const Value parameters = function.dict().get("parameters");
        !parameters.is_nothing() && !parameters.is(Type::kDict)) {
      fail(ErrorKind::kInvalidArgument, "the parameters of 'tools[{}]' must be a JSON schema object", i);
    }
    const std::string name = function.dict().get("name").text();
    unknown.erase(name);
    if (choice == "none" || (conversation.allowed_tools && !allowed.contains(name))) continue;
    offered_.push_back(tool);
    if (choice == "required" || (choice != "auto" && name == choice)) forced_.push_back(function);
  }
  if (!unknown.empty()) {
    fail(ErrorKind::kInvalidArgument, "'allowed_tools' names {}, but 'tools' has no such tool",
         jinja::text_repr(*unknown.begin()));
  }
  if (choice != "auto" && choice != "none" && forced_.empty()) {
    fail(ErrorKind::kInvalidArgument, "'tool_choice' is {}, but 'tools' has no such tool",
         jinja::text_repr(choice));
  }
}

std::optional<ForcedCall> Tools::forced_call(ToolSyntax syntax) const {
  if (forced_.empty()) return std::nullopt;
  const std::string opening(call_opening(syntax));
  if (syntax == ToolSyntax::kMistralNamed && forced_.size() == 1 &&
      is_function_name(forced_[0].dict().get("name").text())) {
    return ForcedCall{opening + forced_[0].dict().get("name").text() + "[ARGS]",
                      arguments_schema(forced_[0], "#")};
  }
  const std::string_view key = syntax == ToolSyntax::kLlama ? "parameters" : "arguments";
  std::string calls;
  for (size_t i = 0; i < forced_.size(); ++i) {
    calls += formatted(R"({0}{{"type": "object", "properties": {{"name": {{"const": {1}}}, "{2}": {3}}}, )"
                       R"("required": ["name", "{2}"], "additionalProperties": false}})",
                       i > 0 ? ", " : "", jinja::to_json(forced_[i].dict().get("name")), key,
                       arguments_schema(forced_[i], formatted("#/anyOf/{}/properties/{}", i, key)));
  }
  return ForcedCall{opening, R"({"anyOf": [)" + calls + "]}"};
}

}  // namespace plancha::text
