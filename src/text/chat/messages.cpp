#include "text/chat/messages.h"

#include "text/chat/image_parts.h"
#include "text/chat/jinja/json.h"
#include "text/chat/jinja/strings.h"

namespace plancha::text {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Type;
using jinja::Value;

/// `where` names the value in the error.
const Value& require(const Value& value, Type type, const std::string& where) {
  if (value.is(type)) return value;
  fail(ErrorKind::kInvalidArgument, "'{}' must be {}", where,
       type == Type::kText   ? "a string"
       : type == Type::kList ? "a list"
                             : "an object");
}

/// `images` is null where there may be none.
Value content_text(const Value& content, const std::string& where, std::vector<ImagePart>* images) {
  if (!content.is(Type::kList)) return require(content, Type::kText, where);
  std::string text;
  bool follows_text = false;
  for (size_t i = 0; i < content.length(); ++i) {
    const std::string place = formatted("{}[{}]", where, i);
    const Dict& part = require(content.array()[i], Type::kDict, place).dict();
    const std::string type = require(part.get("type"), Type::kText, place + ".type").text();
    const bool is_image = type == "image" || type == "image_url";
    if (is_image && images == nullptr)
      fail(ErrorKind::kInvalidArgument, "'{}' is an image, which only a user or a tool may send", place);
    if (!is_image && type != "text" && type != "refusal") {
      fail(ErrorKind::kUnsupported, "'{}' has the type {}; only text and images are supported", place,
           jinja::text_repr(type));
    }
    if (std::exchange(follows_text, !is_image) && !is_image) text += '\n';
    text += is_image ? mark_image(part, place, *images)
                     : require(part.get(type), Type::kText, place + "." + type).text();
  }
  return text;
}

Value normalise_call(const Value& given, const std::string& where) {
  Dict call = require(given, Type::kDict, where).dict();
  const Dict source = require(call.get("function"), Type::kDict, where + ".function").dict();
  Value arguments = source.get("arguments");
  if (!arguments.truth()) arguments = Dict();
  if (arguments.is_text()) arguments = jinja::parse_json(arguments.text()).value_or(arguments);
  Dict function;
  function.set("name", require(source.get("name"), Type::kText, where + ".function.name"));
  function.set("arguments", arguments);
  call.set("function", std::move(function));
  return call;
}

Value normalise_message(const Value& given, const std::string& where, const MessageStyle& style,
                        std::vector<ImagePart>& images) {
  Dict message;
  for (const auto& [key, value] : require(given, Type::kDict, where).dict().entries()) {
    if (key == "tool_calls" && value == List()) continue;
    if ((key == "function_call" || key == "audio" || key == "images" || key == "prefix") && value.truth())
      fail(ErrorKind::kUnsupported, "'{}.{}' is not supported", where, key.text());
    message.set(key, value);
  }
  const std::string role = require(message.get("role"), Type::kText, where + ".role").text();
  if (role == "developer" && !style.knows_developer) message.set("role", "system");
  if (role == "assistant" && message.find("content") == nullptr) message.set("content", "");
  message.set("content", content_text(message.get("content"), where + ".content",
                                      role == "user" || role == "tool" ? &images : nullptr));
  if (const Value* calls = message.find("tool_calls")) {
    List list;
    const std::string field = where + ".tool_calls";
    for (const Value& call : require(*calls, Type::kList, field).array()) {
      list.push_back(normalise_call(call, formatted("{}[{}]", field, list.size())));
    }
    message.set("tool_calls", std::move(list));
  }
  const bool trusted = style.trust_system && (role == "system" || role == "developer");
  return trusted ? Value(std::move(message)) : quote_strings(std::move(message), style.quote);
}

Value tidy_message(const Dict& given) {
  Value reasoning = nullptr;
  for (const char* name : {"reasoning", "thinking", "reasoning_content"})
    if (!given.get(name).is_nothing()) reasoning = given.get(name);
  Dict message;
  if (!reasoning.is_nothing()) message.set("thinking", reasoning);
  for (const auto& [key, value] : given.entries())
    if (!value.is_nothing()) message.set(key, value);
  if (!reasoning.is_nothing()) message.set("reasoning_content", reasoning);
  return message;
}

}  // namespace

Value tidy_messages(const Value& messages) {
  if (!messages.truth()) return messages;
  List result;
  for (const Value& message : messages.array())
    result.push_back(message.is(Type::kDict) ? tidy_message(message.dict()) : message);
  return result;
}

List normalise_messages(const Value& messages, const MessageStyle& style, std::vector<ImagePart>& images) {
  if (!messages.truth()) fail(ErrorKind::kInvalidArgument, "'messages' must have at least one message");
  List result;
  for (const Value& message : messages.array()) {
    result.push_back(normalise_message(message, formatted("messages[{}]", result.size()), style, images));
  }
  return result;
}

Value quote_strings(const Value& value, const Quote& quote) {
  if (!quote) return value;
  if (value.is_text()) return quote(value.text());
  if (value.is(Type::kList)) {
    List list;
    for (const Value& element : value.array()) list.push_back(quote_strings(element, quote));
    return list;
  }
  if (!value.is(Type::kDict)) return value;
  Dict dict;
  for (const auto& [key, element] : value.dict().entries())
    dict.set(quote_strings(key, quote), quote_strings(element, quote));
  return dict;
}

}  // namespace plancha::text
