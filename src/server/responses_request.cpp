#include "server/responses_request.h"

#include "server/options.h"
#include "server/output.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

constexpr std::string_view kFreeForm =
    R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"]})";

std::string part_text(const Field& part) {
  const std::string_view type = part["type"].view();
  if (type != "refusal" && !type.ends_with("text"))
    part.refuse(formatted("has the type '{:.50}'; only text is supported here", type));
  return part[type == "refusal" ? "refusal" : "text"].text();
}

Content part_content(const Field& part) {
  if (part["type"].view() != "input_image") return part_text(part);
  if (part["file_id"]) part["file_id"].refuse("is not supported; give a data URL as 'image_url'");
  return Content(data_url_image(part["image_url"]), part["detail"].optional_text().value_or("auto"));
}

std::string model_name(std::string_view group, std::string_view name) {
  return group.empty() ? std::string(name) : formatted("{}__{}", group, name);
}

/// Of a call or a choice.
std::string model_name(const Field& named) {
  return model_name(named["namespace"].optional_text().value_or(""), named["name"].view());
}

std::string item_type(const Field& item) {
  return item["type"].optional_text().value_or(item["id"] && !item["role"] ? "item_reference" : "message");
}

void read_reference(const Call& call, const Field& id, Transcript& transcript) {
  const std::string_view text = id.view();
  const size_t first = text.find('_'), last = text.rfind('_');
  const auto stored =
      first == last ? nullptr
                    : call.responses.find(call.key, formatted("resp{}", text.substr(first, last - first)));
  const size_t index = stored ? std::strtoul(std::string(text.substr(last + 1)).c_str(), nullptr, 10) : 0;
  if (!stored || index >= stored->items.size()) id.refuse("names no item that is stored here");
  read_item(JsonText(stored->items[index], "an item", kMaxJsonDepth).root(), transcript);
}

/// Collects tools as functions.
struct ToolReader {
  void read(const Field& list, std::string_view group = "", std::string_view lead = "") {
    for (const Field& tool : elements(list, kMaxInputs)) {
      const std::string_view type = tool["type"].view();
      const std::string description = tool["description"].optional_text().value_or("");
      if (type == "namespace" && group.empty()) {
        read(tool["tools"], tool["name"].view(), description);
      } else if (type == "function" || type == "custom") {
        add(tool, group, std::exchange(lead, {}), description);
      } else if (type != "web_search") {
        tool["type"].refuse(
            "must be 'function', 'custom' or 'namespace': OpenAI's own tools are not supported");
      } else if (tool["external_web_access"].flag(true)) {  // else it searches a cache, and there is none
        tool.refuse(R"(searches the web, which is not supported; for Codex, set web_search = "disabled")");
      }
    }
  }

  /// A namespace's description is the `lead` of its first tool's.
  void add(const Field& tool, std::string_view group, std::string_view lead, std::string_view description) {
    const bool free_form = tool["type"].view() == "custom";
    if (free_form && tool["format"] && tool["format"]["type"].view() != "text")
      tool["format"].refuse("is not supported, but for text");
    if (functions.size() == kMaxInputs) tool.refuse(formatted("is past the limit of {} tools", kMaxInputs));
    if (group.size() > kMaxGroupName)
      tool.refuse(formatted("is in a namespace whose name is past {} bytes", kMaxGroupName));
    const std::string name = model_name(group, tool["name"].view());
    if (!tools.try_emplace(name, tool["name"].text(), std::string(group), free_form).second)
      tool["name"].refuse("is given twice");
    functions.push_back(function_tool(name, formatted("{}{}{}", lead, lead.empty() ? "" : "\n", description),
                                      tool, free_form ? std::string(kFreeForm) : tool["parameters"].json()));
  }

  static constexpr size_t kMaxGroupName = 256;
  std::map<std::string, ClientTool>& tools;
  std::vector<std::string> functions;
};

void read_tool_choice(const Field& choice, Conversation& conversation) {
  if (!choice) return;
  if (choice.is_text()) {
    conversation.tool_choice = choice.text();
  } else if (choice["type"].view() == "allowed_tools") {
    conversation.tool_choice = choice["mode"].text();
    if (!has_word("auto required", conversation.tool_choice))
      choice["mode"].refuse("must be 'auto' or 'required'");
    conversation.allowed_tools.emplace();
    for (const Field& tool : choice["tools"].list(kMaxInputs))
      conversation.allowed_tools->push_back(model_name(tool));
  } else {
    conversation.tool_choice = model_name(choice);
  }
}

}  // namespace

void read_item(const Field& item, Transcript& transcript) {
  const std::string type = item_type(item);
  if (type == "message") {
    transcript.say(item["role"], joined_content(item["content"], part_content));
  } else if (type == "reasoning") {
    const Field text = item["content"].first() ? item["content"] : item["summary"];
    if (text) transcript.reason(joined_text(text, part_text));
  } else if (type == "function_call") {
    transcript.call(item["call_id"].text(), model_name(item), item["arguments"].text());
  } else if (type == "custom_tool_call") {
    transcript.call(item["call_id"].text(), model_name(item), dump({{"input", item["input"].view()}}));
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    transcript.answer(item["call_id"].optional_text().value_or(""),
                      joined_content(item["output"], part_content));
  } else {
    item.refuse(formatted("has the type '{:.50}', which is not supported", type));
  }
}

ResponsesInput::ResponsesInput(const Call& call, const Body& body, const LLM& llm) {
  refuse_unsupported(body.root(), Fields::kResponses);
  if (const Field verbosity = body["text"]["verbosity"]; verbosity && verbosity.view() != "medium")
    verbosity.refuse("is not supported");
  const std::optional<std::string> previous = body["previous_response_id"].optional_text();
  if (previous) {
    const auto stored = call.responses.find(call.key, *previous);
    if (!stored) {
      throw ApiError{
          400, "previous_response_not_found",
          formatted("the previous response '{:.100}' is not stored here; send the whole conversation",
                    *previous),
          "previous_response_id"};
    }
    transcript = stored->transcript;
  }
  ToolReader reader{tools};
  reader.read(body["tools"]);
  if (const Field input = body["input"]; input.is_list()) {
    if (input.size() == 0 && !previous) input.refuse("must not be empty");
    for (const Field& item : input.list(kMaxItems)) {
      if (const std::string type = item_type(item); type == "item_reference") {
        read_reference(call, item["id"], transcript);
      } else if (type == "additional_tools") {
        reader.read(item["tools"]);
      } else {
        read_item(item, transcript);
      }
    }
  } else if (input || !previous) {
    transcript.say("user", input.text());
  }
  conversation = transcript.conversation(llm, body["instructions"].optional_text().value_or(""));
  conversation.tools = reader.functions.empty() ? "" : list_of(reader.functions);
  conversation.variables = template_variables(body, body["reasoning"]["effort"]);
  conversation.parallel_tool_calls = body["parallel_tool_calls"].flag(true);
  read_tool_choice(body["tool_choice"], conversation);
}

}  // namespace plancha::server
