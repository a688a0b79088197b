#include "text/chat/tools.h"

#include <set>

#include "text/chat/jinja/json.h"
#include "text/chat/jinja/strings.h"

namespace plancha::text {
namespace {

using jinja::Dict;
using jinja::Type;
using jinja::Value;

Tool tool_of(const Dict& function, bool forced) {
  const Value parameters = function.get("parameters");
  Dict schema = parameters.is_nothing() ? Dict() : parameters.dict();
  if (parameters.is_nothing()) schema.set("properties", Dict());
  schema.set("type", "object");
  return {function.get("name").text(), jinja::to_json(std::move(schema)),
          forced || function.get("strict").truth()};
}

}  // namespace

Value function_of(const Value& tool) {
  return tool.is(Type::kDict) && tool.dict().find("function") != nullptr ? tool.dict().get("function") : tool;
}

Value whole_tool(const Value& tool) {
  Dict function = function_of(tool).dict(), whole;
  if (function.get("description").is_nothing()) function.set("description", "");
  if (function.get("parameters").is_nothing()) function.set("parameters", Dict());
  whole.set("type", "function");
  whole.set("function", std::move(function));
  return whole;
}

Tools::Tools(const Value& tools, const Conversation& conversation) {
  const std::string& choice = conversation.tool_choice;
  forced = choice != "auto" && choice != "none";
  std::set<std::string> allowed;
  if (conversation.allowed_tools)
    allowed.insert(conversation.allowed_tools->begin(), conversation.allowed_tools->end());
  std::set<std::string> unknown = allowed;
  for (size_t i = 0; tools.truth() && i < tools.length(); ++i) {
    const Value& tool = tools.array()[i];
    const Value function = function_of(tool);
    if (!function.is(Type::kDict) || !function.dict().get("name").is_text() ||
        !function.dict().get("name").truth()) {
      fail(ErrorKind::kInvalidArgument, "'tools[{}]' must be a function with a name", i);
    }
    if (const Value parameters = function.dict().get("parameters");
        !parameters.is_nothing() && !parameters.is(Type::kDict)) {
      fail(ErrorKind::kInvalidArgument, "the parameters of 'tools[{}]' must be a JSON schema object", i);
    }
    const std::string name = function.dict().get("name").text();
    unknown.erase(name);
    if (choice == "none" || (conversation.allowed_tools && !allowed.contains(name))) continue;
    offered.push_back(tool);
    if (!forced || choice == "required" || name == choice)
      callable.push_back(tool_of(function.dict(), forced));
  }
  if (!unknown.empty()) {
    fail(ErrorKind::kInvalidArgument, "'allowed_tools' names {}, but 'tools' has no such tool",
         jinja::text_repr(*unknown.begin()));
  }
  if (forced && callable.empty()) {
    fail(ErrorKind::kInvalidArgument, "'tool_choice' is {}, but 'tools' has no such tool",
         jinja::text_repr(choice));
  }
}

}  // namespace plancha::text
