// OpenAI's /v1/responses.
#include <ctime>

#include "server/logprobs.h"
#include "server/options.h"
#include "server/parts.h"
#include "server/responses_request.h"

namespace plancha::server {
namespace {

/// What a response repeats of its request, and the value of each if the request leaves it out.
constexpr std::pair<const char*, const char*> kRepeated[] = {{"instructions", "null"},
                                                             {"max_output_tokens", "null"},
                                                             {"metadata", "{}"},
                                                             {"parallel_tool_calls", "true"},
                                                             {"previous_response_id", "null"},
                                                             {"reasoning", "null"},
                                                             {"store", "true"},
                                                             {"temperature", "null"},
                                                             {"text", R"({"format":{"type":"text"}})"},
                                                             {"tool_choice", R"("auto")"},
                                                             {"tools", "[]"},
                                                             {"top_logprobs", ""},
                                                             {"top_p", "null"},
                                                             {"user", ""}};

/// A free-form tool's text, or all that the model wrote if that has another shape.
std::string free_form_input(const std::string& arguments) {
  const JsonText object(arguments_object(arguments), "a call", simdjson::DEFAULT_MAX_DEPTH);
  return object["input"].is_text() ? object["input"].text() : arguments;
}

class ResponseWriter : public PartWriter {
 public:
  ResponseWriter(const Call& call, const Body& body, const GenerationRequest& request, ResponsesInput input)
      : store_(body["store"].flag(true) ? &call.responses : nullptr),
        key_(call.key),
        tokenizer_(request.llm.tokenizer()),
        streamed_(request.streamed),
        tools_(std::move(input.tools)),
        response_{.id = new_id("resp_"), .transcript = std::move(input.transcript)},
        head_(dump({{"id", response_.id},
                    {"object", "response"},
                    {"created_at", std::time(nullptr)},
                    {"model", request.served->name}})) {
    for (const auto& [name, absent] : kRepeated)
      head_ = with_member(std::move(head_), name, body[name] ? body[name].json() : absent);
    send_response("created", describe("in_progress"));
    send_response("in_progress", describe("in_progress"));
  }

  void add(const Completion& piece, const Usage& usage) override {
    logprobs_.insert(logprobs_.end(), piece.logprobs.begin(), piece.logprobs.end());
    PartWriter::add(piece, usage);
  }

  void finish(const Usage& usage) override {
    const bool cut = finish_reason_ == FinishReason::kLength;
    const char* status = cut ? "incomplete" : "completed";
    response_.body = describe(
        status,
        {{"incomplete_details", cut ? Json{{"reason", "max_output_tokens"}} : Json()},
         {"usage",
          {{"input_tokens", usage.prompt},
           {"input_tokens_details", {{"cached_tokens", usage.cached}, {"cache_write_tokens", 0}}},
           {"output_tokens", usage.generated},
           {"output_tokens_details", {{"reasoning_tokens", std::min(reasoning_tokens_, usage.generated)}}},
           {"total_tokens", usage.prompt + usage.generated}}}});
    send_response(status, response_.body);
    if (!streamed_) output = response_.body;
    if (store_ == nullptr) return;
    for (const std::string& item : response_.items)
      read_item(JsonText(item, "an item", kMaxJsonDepth).root(), response_.transcript);
    store_->add(key_, std::move(response_));
  }

  void reassure() override { send_response("in_progress", describe("in_progress")); }

  /// OpenAI's client raises the first of these, and Codex reads the second.
  void fail(const ApiError& error) override {
    Json flat{{"code", error.code}, {"message", error.message}, {"param", nullptr}};
    flat["error"] = Json(flat);
    send("error", dump(flat));
    send_response("failed",
                  describe("failed", {{"error", {{"code", "server_error"}, {"message", error.message}}}}));
  }

 private:
  void open(const Part& part) override {
    const auto found = tools_.find(part.name);
    tool_ = found != tools_.end() ? found->second : ClientTool{part.name};
    const bool call = part.kind == Part::kCall, text = part.kind == Part::kText;
    item_id_ = item_id(call ? "fc" : text ? "msg" : "rs", response_.id, part.index);
    topic_ = text              ? "response.output_text"
             : !call           ? "response.reasoning_text"
             : tool_.free_form ? "response.custom_tool_call_input"
                               : "response.function_call_arguments";
    Json place{{"item_id", item_id_}, {"output_index", part.index}};
    if (!call) place["content_index"] = 0;
    place_ = dump(place);
    send_item("added", part, dump(item(part, "in_progress", Json::array())));
    if (!call) send("response.content_part.added", with_member(place_, "part", dump(content(part, {}))));
  }

  void grow(const Part& part, const std::string& text) override {
    if (!streamed_ || (part.kind == Part::kCall && tool_.free_form)) return;
    std::string data = with_member(place_, "delta", dump(text));
    if (part.kind == Part::kText) {
      const auto fresh = std::span(logprobs_).subspan(std::exchange(logprobs_sent_, logprobs_.size()));
      data = with_member(std::move(data), "logprobs",
                         fresh.empty() ? "[]" : dump(logprob_list(fresh, tokenizer_)));
    }
    send(topic_ + ".delta", std::move(data));
  }

  void close(const Part& part, bool cut) override {
    Json parts = Json::array();
    if (part.kind != Part::kCall) {
      const Json& whole = parts.emplace_back(content(part, logprobs_));
      const std::string done = with_member(place_, "text", dump(part.text));
      send(topic_ + ".done",
           part.kind == Part::kText ? with_member(done, "logprobs", dump(whole["logprobs"])) : done);
      send("response.content_part.done", with_member(place_, "part", dump(whole)));
    } else if (tool_.free_form) {
      const std::string input = dump(free_form_input(part.text));
      send(topic_ + ".delta", with_member(place_, "delta", input));
      send(topic_ + ".done", with_member(place_, "input", input));
    } else {
      send(topic_ + ".done",
           with_member(with_member(place_, "name", dump(tool_.name)), "arguments", dump(part.text)));
    }
    if (part.kind == Part::kReasoning) reasoning_tokens_ += std::ssize(tokenizer_.encode(part.text, false));
    if (part.kind == Part::kText) {
      logprobs_.clear();
      logprobs_sent_ = 0;
    }
    send_item(
        "done", part,
        response_.items.emplace_back(dump(item(part, cut ? "incomplete" : "completed", std::move(parts)))));
  }

  Json content(const Part& part, std::span<const TokenScores> logprobs) const {
    if (part.kind == Part::kReasoning) return {{"type", "reasoning_text"}, {"text", part.text}};
    return {{"type", "output_text"},
            {"text", part.text},
            {"annotations", Json::array()},
            {"logprobs", logprob_list(logprobs, tokenizer_)}};
  }

  Json item(const Part& part, const char* status, Json parts) const {
    Json json{{"id", item_id_}, {"status", status}};
    if (part.kind == Part::kText) {
      json.update({{"type", "message"}, {"role", "assistant"}, {"content", std::move(parts)}});
    } else if (part.kind == Part::kReasoning) {
      json.update({{"type", "reasoning"}, {"summary", Json::array()}, {"content", std::move(parts)}});
    } else {
      json.update({{"type", tool_.free_form ? "custom_tool_call" : "function_call"},
                   {"call_id", "call_" + part.call_id},
                   {"name", tool_.name}});
      json[tool_.free_form ? "input" : "arguments"] =
          tool_.free_form ? free_form_input(part.text) : part.text;
      if (!tool_.group.empty()) json["namespace"] = tool_.group;
    }
    return json;
  }

  std::string describe(const char* status, const Json& ending = Json::object()) const {
    Json state{{"status", status}, {"error", nullptr}, {"incomplete_details", nullptr}, {"usage", nullptr}};
    state.update(ending);
    return with_member(merged(head_, dump(state)), "output", list_of(response_.items));
  }

  void send_item(const std::string& stage, const Part& part, const std::string& item) {
    send("response.output_item." + stage, with_member(dump({{"output_index", part.index}}), "item", item));
  }

  void send_response(const std::string& stage, const std::string& response) {
    send("response." + stage, with_member("{}", "response", response));
  }

  void send(const std::string& type, std::string data) {
    if (!streamed_) return;
    data = with_member(std::move(data), "type", '"' + type + '"');
    output += event(type, with_member(std::move(data), "sequence_number", std::to_string(sequence_++)));
  }

  ResponseStore* store_;  // null if the response is not to be kept
  size_t key_;
  Tokenizer tokenizer_;
  bool streamed_;
  std::map<std::string, ClientTool> tools_;
  StoredResponse response_;
  std::string head_;
  int64_t sequence_ = 0, reasoning_tokens_ = 0;
  std::vector<TokenScores> logprobs_;  // since the last text was closed
  size_t logprobs_sent_ = 0;

  // Of the open part:
  std::string item_id_, topic_, place_;
  ClientTool tool_;
};

std::string stored_id(const Call& call) { return call.request.path.substr(kStoredResponseRoute.size()); }

ApiError not_stored(const Call& call) {
  return {404, "not_found", formatted("the response '{:.100}' is not stored here", stored_id(call))};
}

}  // namespace

Response create_response(const Call& call) {
  const Body body(call.request);
  GenerationRequest request(call, body);
  ResponsesInput input(call, body, request.llm);
  GenerateOptions& options = request.options = read_single_options(body.root());
  if (const auto most = body["max_output_tokens"].integer(1)) options.max_new_tokens = int(*most);
  constrain(options, body["text"]["format"], response_schema(body["text"]["format"]));
  const int alternatives = int(body["top_logprobs"].integer(0, kMaxTopLogprobs).value_or(0));
  if (alternatives > 0) options.logprobs = alternatives;
  for (const Field& included : elements(body["include"], kMaxInputs))
    if (included.view() == "message.output_text.logprobs") options.logprobs = alternatives;
  request.prompt = std::move(input.conversation);
  const auto writer = std::make_shared<ResponseWriter>(call, body, request, std::move(input));
  return generate(call, std::move(request), writer);
}

Response response_token_count(const Call& call) {
  const Body body(call.request);
  const GenerationRequest request(call, body);
  const Tokens tokens = request.llm.encode(ResponsesInput(call, body, request.llm).conversation);
  return {.body = dump({{"object", "response.input_tokens"}, {"input_tokens", tokens.size()}})};
}

Response retrieve_response(const Call& call) {
  const auto stored = call.responses.find(call.key, stored_id(call));
  if (!stored) throw not_stored(call);
  return {.body = stored->body};
}

Response delete_response(const Call& call) {
  if (!call.responses.remove(call.key, stored_id(call))) throw not_stored(call);
  return {.body = dump({{"id", stored_id(call)}, {"object", "response"}, {"deleted", true}})};
}

}  // namespace plancha::server
