// Ollama's routes that run a model.
#include <charconv>
#include <cmath>
#include <ctime>

#include "server/encoding.h"
#include "server/generation.h"
#include "server/logprobs.h"
#include "server/options.h"
#include "server/transcript.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

constexpr size_t kMaxCallsOfMessage = 1024;

int64_t nanoseconds(Clock::duration time) { return std::chrono::nanoseconds(time).count(); }

/// Seconds, or a text such as "1h30m".
double seconds_of(const Field& duration) {
  float number = 0;
  if (!duration.is_text()) return duration.read(number), number;
  const std::map<std::string_view, double> units = {{"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1},
                                                    {"", 1},      {"m", 60},    {"h", 3600}};
  std::string_view rest = duration.view();
  double seconds = 0;
  do {
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
    rest.remove_prefix(end - rest.data());
    const std::string_view unit = rest.substr(0, rest.find_first_of("0123456789.-"));
    if (error != std::errc() || !std::isfinite(number) || !units.contains(unit))
      duration.refuse("must be seconds, or a time such as '1h30m'");
    seconds += number * units.at(unit);
    rest.remove_prefix(unit.size());
  } while (!rest.empty());
  return duration.view().starts_with('-') ? -1 : seconds;
}

std::optional<std::chrono::seconds> read_keep_alive(const Body& body) {
  if (!body["keep_alive"]) return std::nullopt;
  const double seconds = seconds_of(body["keep_alive"]);
  return std::chrono::seconds(seconds < 0 ? -1 : int64_t(std::ceil(std::min(seconds, 1e9))));
}

void keep_alive(const Call& call, const Body& body, const std::string& name) {
  if (const auto time = read_keep_alive(body)) call.models.keep_alive(name, *time);
}

/// `message` in a chat, and `response` otherwise.
Json reply_fields(const Reply& piece, bool chat) {
  Json text{{chat ? "content" : "response", piece.content}};
  if (!piece.reasoning.empty()) text["thinking"] = piece.reasoning;
  if (chat) text["role"] = "assistant";
  return text;
}

/// A request with nothing to answer loads its model, or with a `keep_alive` of 0 unloads it.
Response load_only(const Call& call, const Body& body, bool chat) {
  const std::string name = body["model"].text();
  const bool unloads = read_keep_alive(body) == std::chrono::seconds(0);
  const Lease served = unloads ? nullptr : call.models.named(name, call.request.check_wanted);
  keep_alive(call, body, call.models.describe(name).name);
  Json json = chat ? Json{{"message", reply_fields({}, chat)}} : reply_fields({}, chat);
  json.update({{"model", name},
               {"created_at", timestamp(std::time(nullptr))},
               {"done", true},
               {"done_reason", unloads ? "unload" : "load"}});
  return {.body = dump(json) + "\n"};
}

class OllamaWriter : public Writer {
 public:
  /// `history` is that of a prompt that went through the template.
  OllamaWriter(const Call& call, const Body& body, const GenerationRequest& request, bool chat,
               std::optional<Json> history)
      : tokenizer_(request.llm.tokenizer()),
        streamed_(request.streamed),
        chat_(chat),
        head_(dump({{"model", body["model"].optional_text().value_or(request.served->name)},
                    {"created_at", timestamp(std::time(nullptr))}})),
        arrival_(call.request.arrival),
        history_(std::move(history)) {}

  std::string_view stream_type() const override { return "application/x-ndjson"; }

  /// Calls are held back, since this API gives each whole.
  void add(const Completion& piece, const Usage& /*usage*/) override {
    reply_.append(piece);
    if (streamed_ && (!piece.content.empty() || !piece.reasoning.empty() || !piece.logprobs.empty()))
      write(piece, "", R"({"done":false})");
  }

  void finish(const Usage& usage) override {
    const std::string calls = call_list();
    if (streamed_ && !calls.empty()) write({}, calls, R"({"done":false})");
    const Clock::time_point now = Clock::now();
    Json ending{{"done", true},
                {"done_reason", reply_.finish_reason == FinishReason::kLength ? "length" : "stop"},
                {"total_duration", nanoseconds(now - arrival_)},
                {"load_duration", nanoseconds(usage.start - arrival_)},
                {"prompt_eval_count", usage.prompt},
                {"prompt_eval_duration", nanoseconds(usage.first_token - usage.start)},
                {"eval_count", usage.generated},
                {"eval_duration", nanoseconds(now - usage.first_token)}};
    if (history_) {
      history_->push_back(reply_.content);
      ending["context"] = tokenizer_.encode(dump(*history_), false);
    }
    write(streamed_ ? Completion() : reply_, streamed_ ? "" : calls, dump(ending));
  }

  void reassure() override { write({}, "", R"({"done":false})"); }
  void fail(const ApiError& error) override { output += error_response(error, Api::kOllama).body + "\n"; }

 private:
  void write(const Completion& piece, const std::string& calls, const std::string& state) {
    const std::string text = with_member(dump(reply_fields(piece, chat_)), "tool_calls", calls);
    std::string line = merged(chat_ ? with_member(head_, "message", text) : merged(head_, text), state);
    if (!piece.logprobs.empty())
      line = with_member(std::move(line), "logprobs", dump(logprob_list(piece.logprobs, tokenizer_)));
    output.append(line) += '\n';
  }

  std::string call_list() const {
    std::vector<std::string> calls;
    for (const ToolCall& call : reply_.tool_calls) {
      const std::string function = with_member(dump({{"index", call.index}, {"name", call.name}}),
                                               "arguments", arguments_object(call.arguments));
      calls.push_back(with_member(dump({{"id", "call_" + call.id}}), "function", function));
    }
    return calls.empty() ? "" : list_of(calls);
  }

  Tokenizer tokenizer_;
  bool streamed_, chat_;
  std::string head_;
  Clock::time_point arrival_;
  std::optional<Json> history_;
  Completion reply_;
};

GenerationRequest ollama_request(const Call& call, const Body& body) {
  refuse_unsupported(body.root(), Fields::kOllama);
  GenerationRequest request(call, body);
  keep_alive(call, body, request.served->name);
  request.streamed = body["stream"].flag(true);
  const Field fields = body["options"], format = body["format"];
  GenerateOptions& options = request.options = read_single_options(fields, "num_predict");
  if (const auto most = fields["num_predict"].integer(-2); most > 0) options.max_new_tokens = int(*most);
  if (options.seed == uint64_t(-1)) options.seed.reset();
  options.logprobs = read_logprobs(body);
  if (format.is_text() && !format.view().empty() && format.view() != "json")
    format.refuse("must be 'json' or a JSON schema");
  constrain(options, format, !format.is_text() ? format.json() : format.view().empty() ? "" : kAnyObject);
  return request;
}

Conversation ollama_conversation(const Body& body, const Transcript& transcript, const LLM& llm,
                                 std::string_view system) {
  const Field think = body["think"];
  const bool levelled = think.is_text();
  Conversation conversation = transcript.conversation(llm, system);
  conversation.variables =
      template_variables(body, levelled ? think : body["reasoning_effort"],
                         think && !levelled ? std::optional(think.flag()) : std::nullopt);
  conversation.continue_final_message = transcript.is_prefilled();
  return conversation;
}

/// Here images come beside the text, and go before it.
Content after_images(const Field& images, std::string text) {
  Content content;
  for (const Field& image : elements(images, kMostImages)) content.append(Content(base64_image(image)), "");
  content.append(std::move(text), "");
  return content;
}

/// Here calls need no ids, and a result may name its tool or just come in order.
Transcript ollama_transcript(const Field& messages) {
  Transcript transcript;
  std::vector<ToolCall> unanswered;
  int count = 0;
  for (const Field& message : messages.list(kMaxItems)) {
    refuse_unsupported(message, Fields::kOllama);
    const Content content = after_images(message["images"], message["content"].optional_text().value_or(""));
    if (message["role"].view() == "tool") {
      const auto id = message["tool_call_id"].optional_text(), name = message["tool_name"].optional_text();
      const auto call = std::ranges::find_if(
          unanswered, [&](const ToolCall& it) { return id ? it.id == id : !name || it.name == name; });
      transcript.answer(call != unanswered.end() ? call->id : id.value_or(""), content);
      if (call != unanswered.end()) unanswered.erase(call);
      continue;
    }
    transcript.reason(message["thinking"].optional_text().value_or(""));
    transcript.say(message["role"], content);
    unanswered.clear();
    for (const Field& given : elements(message["tool_calls"], kMaxCallsOfMessage)) {
      const Field function = given["function"];
      const ToolCall& call = unanswered.emplace_back(
          0, given["id"].optional_text().value_or(formatted("{:09}", count++)), function["name"].text());
      transcript.call(call.id, call.name, function["arguments"].embedded_json());
    }
  }
  return transcript;
}

/// `context` is opaque to clients. Ours is the ids of a JSON list of the turns so far.
Json read_history(const Field& context, const LLM& llm) {
  if (!context || context.size() == 0) return Json::array();
  if (context.size() > 2 * size_t(llm.model().info().context)) context.refuse("is longer than the context");
  try {
    Json history = Json::array();
    const JsonText turns(llm.tokenizer().decode(context.tokens(), false), "it", kMaxJsonDepth);
    for (const Field& turn : turns.root().list(kMaxItems)) history.push_back(turn.view());
    return history;
  } catch (const Error&) {
    context.refuse("must be one that this server gave for this model");
  }
}

}  // namespace

Response ollama_chat(const Call& call) {
  const Body body(call.request);
  if (!body["messages"] || body["messages"].size() == 0) return load_only(call, body, true);
  if (!elements(body["images"], kMostImages).empty()) body["images"].refuse("must be within a message");
  GenerationRequest request = ollama_request(call, body);
  Conversation conversation = ollama_conversation(body, ollama_transcript(body["messages"]), request.llm, "");
  if (body["tools"] && body["tools"].size() > 0) conversation.tools = body["tools"].json();
  request.prompt = std::move(conversation);
  const auto writer = std::make_shared<OllamaWriter>(call, body, request, true, std::nullopt);
  return generate(call, std::move(request), writer);
}

Response ollama_generate(const Call& call) {
  const Body body(call.request);
  const auto text = [&](const char* name) { return body[name].optional_text().value_or(""); };
  const std::string prompt = text("prompt"), suffix = text("suffix");
  const bool has_images = body["images"] && body["images"].size() > 0;
  if (prompt.empty() && suffix.empty() && !has_images) return load_only(call, body, false);
  GenerationRequest request = ollama_request(call, body);
  std::optional<Json> history;
  if (suffix.empty() && !body["raw"].flag() && !request.llm.tokenizer().chat_template().empty()) {
    history.emplace(read_history(body["context"], request.llm));
    Transcript transcript;
    for (size_t i = 0; i < history->size(); ++i)
      transcript.say(i % 2 == 0 ? "user" : "assistant", (*history)[i].get<std::string>());
    transcript.say("user", after_images(body["images"], prompt));
    history->push_back(prompt);
    if (has_images) history.reset();  // a context cannot hold them
    request.prompt = ollama_conversation(body, transcript, request.llm, text("system"));
  } else {
    for (const char* name : {"system", "context", "images"})
      if (body[name] && !has_word(R"("" [])", body[name].json()))
        body[name].refuse("needs a chat template, and neither 'raw' nor 'suffix'");
    if (suffix.empty()) {
      request.prompt = std::vector<Tokens>{request.llm.encode(prompt)};
    } else {
      request.prompt = Gaps{{prompt}, suffix};
    }
  }
  const auto writer = std::make_shared<OllamaWriter>(call, body, request, false, std::move(history));
  return generate(call, std::move(request), writer);
}

Response ollama_embed(const Call& call) {
  const Body body(call.request);
  const Lease served = call.lease(body, "embedding");
  keep_alive(call, body, served->name);
  const Clock::time_point loaded = Clock::now();
  const Field input = body["input"];
  const Encoded encoded = !input || has_word(R"("" [])", input.json())
                              ? Encoded()
                              : embed(call, body.root(), served, {input, served}, true);
  return {.body = dump({{"model", body["model"].optional_text().value_or(served->name)},
                        {"embeddings", vector_list(encoded.values)},
                        {"total_duration", nanoseconds(Clock::now() - call.request.arrival)},
                        {"load_duration", nanoseconds(loaded - call.request.arrival)},
                        {"prompt_eval_count", encoded.tokens}})};
}

/// The older route, for one text.
Response ollama_embeddings(const Call& call) {
  const Body body(call.request);
  const Lease served = call.lease(body, "embedding");
  keep_alive(call, body, served->name);
  const bool empty = body["prompt"].optional_text().value_or("").empty();
  const Encoded encoded =
      empty ? Encoded() : embed(call, body.root(), served, {body["prompt"], served}, false);
  return {.body = dump({{"embedding", encoded.values.values}})};
}

}  // namespace plancha::server
