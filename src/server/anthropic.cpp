// Anthropic's /v1/messages.
#include "server/options.h"
#include "server/output.h"
#include "server/parts.h"
#include "server/transcript.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

std::string block_text(const Field& block) {
  const std::string_view type = block["type"].view();
  if (type == "text") return block["text"].text();
  if (type == "tool_reference") return block["tool_name"].text();
  if (type != "document" || block["source"]["type"].view() != "text")
    block.refuse(formatted("has the type '{:.50}'; only text is supported here", type));
  if (block["citations"]["enabled"].flag()) block["citations"].refuse("is not supported");
  std::string text;
  for (const char* key : {"title", "context"})
    if (block[key]) text += block[key].text() + "\n";
  return text + block["source"]["data"].text();
}

/// Claude Code opens with a line for billing that differs between requests, and would spoil every prefix.
std::string system_text(const Field& block) {
  std::string text = block_text(block);
  return text.starts_with("x-anthropic-billing-header:") ? "" : text;
}

Content block_content(const Field& block) {
  if (block["type"].view() != "image") return block_text(block);
  const Field source = block["source"];
  return Content(source["type"].view() == "base64" ? base64_image(source["data"])
                                                   : data_url_image(source["url"]));
}

void read_block(const Field& role, const Field& block, Transcript& transcript) {
  const std::string_view type = block["type"].view();
  if (type == "thinking") {
    transcript.reason(block["thinking"].view());
  } else if (type == "tool_use") {
    transcript.call(block["id"].text(), block["name"].text(), block["input"].json());
  } else if (type == "tool_result") {
    Content result{std::string(block["is_error"].flag() ? "Error: " : "")};
    if (block["content"]) result.append(joined_content(block["content"], block_content), "");
    transcript.answer(block["tool_use_id"].text(), result);
  } else if (type != "redacted_thinking") {
    transcript.say(role, block_content(block));
  }
}

void read_anthropic_tools(const Body& body, Conversation& conversation) {
  std::vector<std::string> tools;
  for (const Field& tool : elements(body["tools"], kMaxInputs)) {
    if (tool["type"].optional_text().value_or("custom") != "custom")
      tool["type"].refuse("must be 'custom': Anthropic's own tools are not supported");
    std::string description = tool["description"].optional_text().value_or("");
    if (tool["input_examples"]) description += "\nExamples: " + tool["input_examples"].json();
    tools.push_back(function_tool(tool["name"].view(), description, tool, tool["input_schema"].json()));
  }
  if (!tools.empty()) conversation.tools = list_of(tools);
  const Field choice = body["tool_choice"];
  if (!choice) return;
  const std::string type = choice["type"].text();
  if (!has_word("auto none any tool", type)) choice["type"].refuse("must be 'auto', 'none', 'any' or 'tool'");
  conversation.tool_choice = type == "tool" ? choice["name"].text() : type == "any" ? "required" : type;
  conversation.parallel_tool_calls = !choice["disable_parallel_tool_use"].flag();
}

/// In this API a model thinks only if asked to.
bool wants_thinking(const Field& thinking) {
  if (thinking && !has_word("enabled adaptive disabled", thinking["type"].view()))
    thinking["type"].refuse("must be 'enabled', 'adaptive' or 'disabled'");
  return thinking && thinking["type"].view() != "disabled";
}

Conversation anthropic_conversation(const Body& body, const LLM& llm) {
  refuse_unsupported(body.root(), Fields::kMessages);
  if (const Field budget = body["output_config"]["task_budget"]) budget.refuse("is not supported");
  for (const Field& edit : elements(body["context_management"]["edits"], kMaxInputs)) {
    if (!edit["type"].view().starts_with("clear_thinking") ||
        !has_word(R"("all" {"type":"all"})", edit["keep"].json()))
      edit.refuse("is not supported, but for one that keeps all thinking");
  }
  Transcript transcript;
  if (body["messages"].size() == 0) body["messages"].refuse("must not be empty");
  for (const Field& message : body["messages"].list(kMaxItems)) {
    const Field content = message["content"];
    if (!content.is_list()) {
      transcript.say(message["role"], content.text());
      continue;
    }
    for (const Field& block : content.list(kMaxItems)) read_block(message["role"], block, transcript);
  }
  Conversation conversation =
      transcript.conversation(llm, body["system"] ? joined_text(body["system"], system_text) : "");
  conversation.variables =
      template_variables(body, body["output_config"]["effort"], wants_thinking(body["thinking"]));
  conversation.continue_final_message = transcript.is_prefilled();
  read_anthropic_tools(body, conversation);
  return conversation;
}

class MessageWriter : public PartWriter {
 public:
  MessageWriter(const Body& body, const GenerationRequest& request)
      : streamed_(request.streamed),
        shows_thinking_(body["thinking"]["display"].optional_text() != "omitted"),
        max_tokens_(request.options.max_new_tokens),
        head_{{"id", new_id("msg_")},
              {"type", "message"},
              {"role", "assistant"},
              {"model", request.served->name}} {}

  void add(const Completion& piece, const Usage& usage) override {
    if (streamed_ && !std::exchange(begun_, true)) {
      Json message = head_;
      message.update({{"content", Json::array()},
                      {"stop_reason", nullptr},
                      {"stop_sequence", nullptr},
                      {"usage", describe(usage, 0)}});
      send("message_start", {{"message", std::move(message)}});
    }
    stop_string_ = piece.stop_string;
    PartWriter::add(piece, usage);
  }

  void finish(const Usage& usage) override {
    const std::string_view reason = stop_reason(usage);
    const Json ending{{"stop_reason", reason},
                      {"stop_sequence", reason == "stop_sequence" ? Json(stop_string_) : Json()}};
    if (streamed_) {
      send("message_delta", {{"delta", ending}, {"usage", describe(usage, usage.generated)}});
      return send("message_stop", Json::object());
    }
    head_.update(ending);
    head_["usage"] = describe(usage, usage.generated);
    output = with_member(dump(head_), "content", list_of(blocks_));
  }

  void reassure() override { send("ping", Json::object()); }
  void fail(const ApiError& error) override {
    output += event("error", error_response(error, Api::kAnthropic).body);
  }

 private:
  // Clients keep only thinking that is signed. Nothing checks it.
  static constexpr const char* kSignature = "plancha";

  void open(const Part& part) override {
    if (!streamed_) return;
    const std::string start = dump({{"type", "content_block_start"}, {"index", part.index}});
    output += event("content_block_start", with_member(start, "content_block", block(part, "")));
  }

  void grow(const Part& part, const std::string& text) override {
    if (part.kind == Part::kText) send_delta(part, "text_delta", "text", text);
    if (part.kind == Part::kCall) send_delta(part, "input_json_delta", "partial_json", text);
    if (part.kind == Part::kReasoning && shows_thinking_)
      send_delta(part, "thinking_delta", "thinking", text);
  }

  void close(const Part& part, bool /*cut*/) override {
    if (!streamed_) return blocks_.push_back(block(part, kSignature));
    if (part.kind == Part::kReasoning) send_delta(part, "signature_delta", "signature", kSignature);
    send("content_block_stop", {{"index", part.index}});
  }

  std::string block(const Part& part, std::string_view signature) const {
    if (part.kind == Part::kText) return dump({{"type", "text"}, {"text", part.text}});
    if (part.kind == Part::kReasoning)
      return dump(
          {{"type", "thinking"}, {"thinking", shows_thinking_ ? part.text : ""}, {"signature", signature}});
    return with_member(dump({{"type", "tool_use"}, {"id", "toolu_" + part.call_id}, {"name", part.name}}),
                       "input", arguments_object(part.text));
  }

  void send_delta(const Part& part, std::string_view type, std::string_view key, const std::string& text) {
    if (!streamed_) return;
    output +=
        event("content_block_delta",
              formatted(R"({{"type":"content_block_delta","index":{},"delta":{{"type":"{}","{}":{}}}}})",
                        part.index, type, key, dump(text)));
  }

  void send(const std::string& type, Json data) {
    data["type"] = type;
    output += event(type, dump(data));
  }

  std::string_view stop_reason(const Usage& usage) const {
    if (finish_reason_ == FinishReason::kToolCalls) return "tool_use";
    if (finish_reason_ == FinishReason::kStop) return stop_string_.empty() ? "end_turn" : "stop_sequence";
    return usage.generated == max_tokens_ ? "max_tokens" : "model_context_window_exceeded";
  }

  /// Here the input's count leaves out what was cached.
  static Json describe(const Usage& usage, int64_t generated) {
    return {{"input_tokens", usage.prompt - usage.cached},
            {"cache_read_input_tokens", usage.cached},
            {"cache_creation_input_tokens", 0},
            {"output_tokens", generated}};
  }

  bool streamed_, shows_thinking_, begun_ = false;
  std::optional<int> max_tokens_;
  Json head_;
  std::string stop_string_;
  std::vector<std::string> blocks_;
};

}  // namespace

Response anthropic_messages(const Call& call) {
  const Body body(call.request);
  GenerationRequest request(call, body);
  GenerateOptions& options = request.options = read_single_options(body.root(), "stop_sequences");
  for (const Field& stop : elements(body["stop_sequences"], kMaxStops)) options.stop.push_back(stop.text());
  for (const Field& format : {body["output_config"]["format"], body["output_format"]})
    constrain(options, format, response_schema(format));
  const Conversation& conversation =
      request.prompt.emplace<Conversation>(anthropic_conversation(body, request.llm));
  if (const Field thinking = body["thinking"];
      wants_thinking(thinking) && !conversation.continue_final_message)
    request.reasoning_budget = thinking["budget_tokens"].integer(1);
  const auto writer = std::make_shared<MessageWriter>(body, request);
  return generate(call, std::move(request), writer);
}

Response anthropic_token_count(const Call& call) {
  const Body body(call.request);
  const GenerationRequest request(call, body);
  return {.body =
              dump({{"input_tokens", request.llm.encode(anthropic_conversation(body, request.llm)).size()}})};
}

}  // namespace plancha::server
