#include "server/transcript.h"

#include "base/error.h"
#include "server/options.h"
#include "server/output.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

constexpr size_t kMaxTranscriptBytes = 32 << 20;  // all that a template may write

}  // namespace

Transcript::Message& Transcript::turn_of(std::string_view role, size_t added_bytes) {
  bytes_ += added_bytes + sizeof(Message);
  if (bytes_ > kMaxTranscriptBytes)
    fail(ErrorKind::kInvalidArgument, "the conversation has more than {} bytes, too many for the context",
         kMaxTranscriptBytes);
  if (messages_.empty() || messages_.back().role != role || role == "tool")
    messages_.push_back({std::string(role)});
  return messages_.back();
}

void Transcript::say(const Field& role, const Content& content) {
  if (!has_word("user assistant system developer", role.view()))
    role.refuse("must be 'user', 'assistant' or 'system'");
  say(role.view(), content);
}

void Transcript::say(std::string_view role, const Content& content) {
  const bool instructs = role == "system" || role == "developer";
  const bool leads = messages_.empty() || messages_.back().role == "system";
  turn_of(!instructs ? role : leads ? "system" : "user", content.bytes()).content.append(content, "\n\n");
}

void Transcript::reason(std::string_view text) {
  if (text.empty()) return;
  std::string& reasoning = turn_of("assistant", text.size()).reasoning;
  reasoning.append(reasoning.empty() ? "" : "\n\n").append(text);
}

void Transcript::call(const std::string& id, const std::string& name, std::string arguments) {
  Message& message = turn_of("assistant", 2 * (id.size() + name.size()) + arguments.size());
  message.calls.push_back({0, id, name, std::move(arguments)});
  names_[id] = name;
}

void Transcript::answer(const std::string& id, const Content& content) {
  Message& message = turn_of("tool", id.size() + content.bytes() + names_[id].size());
  message.call_id = id;
  message.content = content;
}

bool Transcript::is_prefilled() const {
  return !messages_.empty() && messages_.back().role == "assistant" && messages_.back().calls.empty();
}

Conversation Transcript::conversation(const LLM& llm, std::string_view instructions) const {
  Conversation result;
  Json list = Json::array();
  std::span rest(messages_);
  Content system{std::string(instructions)};
  const bool has_system = !rest.empty() && rest[0].role == "system";
  if (has_system) system.append(std::exchange(rest, rest.subspan(1))[0].content, "\n\n");
  if (has_system || !instructions.empty())
    list.push_back({{"role", "system"}, {"content", system.json(result.images)}});
  for (const Message& message : rest) {
    Json& json =
        list.emplace_back(Json{{"role", message.role}, {"content", message.content.json(result.images)}});
    if (!message.reasoning.empty()) json["reasoning_content"] = message.reasoning;
    for (const ToolCall& call : message.calls) {
      json["tool_calls"].push_back({{"id", call.id},
                                    {"type", "function"},
                                    {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
    }
    if (message.role != "tool") continue;
    json["tool_call_id"] = message.call_id;
    if (const std::string& name = names_.at(message.call_id); !name.empty()) json["name"] = name;
  }
  result.messages = dump(list);
  check_length(JsonText(result.messages, "the conversation", kMaxJsonDepth).root("messages"), llm);
  return result;
}

std::string joined_text(const Field& content, const std::function<std::string(const Field& part)>& text_of) {
  if (!content.is_list()) return content.text();
  std::vector<std::string> texts;
  for (const Field& part : content.list(kMaxItems))
    if (std::string text = text_of(part); !text.empty()) texts.push_back(std::move(text));
  return join(texts, "\n");
}

std::string function_tool(std::string_view name, std::string_view description, const Field& tool,
                          std::string_view parameters) {
  Json head{{"name", name}};
  if (!description.empty()) head["description"] = description;
  const std::string function = with_member(with_member(dump(head), "parameters", parameters), "strict",
                                           tool["strict"].flag() ? "true" : "");
  return with_member(R"({"type":"function"})", "function", function);
}

std::string arguments_object(const std::string& written) {
  if (written.empty()) return "{}";
  simdjson::dom::parser parser;
  simdjson::dom::object object;
  if (parser.parse(written).get(object)) return dump({{"INVALID_JSON", written}});
  return simdjson::minify(object);
}

}  // namespace plancha::server
