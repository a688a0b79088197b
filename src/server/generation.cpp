#include <ctime>

#include "server/endpoints.h"
#include "server/generation_request.h"
#include "server/output.h"

namespace plancha::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kPatience = 100ms;     // between looks at whether the client is still there
constexpr float kImpossible = -9999;  // OpenAI's stand-in for the logarithm of 0

/// One request's generation, and its answer in the shape of a chat or of a plain completion.
class Answer {
 public:
  enum Shape { kChat, kText };

  Answer(const Call& call, const Body& body, Shape shape)
      : request_(call.request),
        statistics_(call.statistics),
        served_(call.models.choose(body["model"].optional_text(), "generation", call.request.check_wanted)),
        llm_(std::get<LLM>(served_->handle)),
        shape_(shape),
        options_(read_options(call, body, shape)),
        streamed_(body["stream"].flag()),
        streams_usage_(body["stream_options"]["include_usage"].flag()),
        id_(new_id(shape == kChat ? "chatcmpl" : "cmpl")),
        choices_(options_.n),
        stream_(shape == kChat ? llm_.stream(read_conversation(body, llm_), options_) : complete(body)) {}

  bool is_streamed() const { return streamed_; }

  std::string whole() {
    std::vector<Completion> replies(choices_.size());
    while (!stream_.done()) {
      for (const Completion& piece : ready_pieces()) replies[piece.index].append(piece);
    }
    Json choices = Json::array();
    for (size_t i = 0; i < replies.size(); ++i) choices.push_back(choice(int(i), replies[i]));
    return envelope(std::move(choices), usage());
  }

  /// Whatever is ready goes out in one write, so a slow client costs fewer of them.
  void send_events(const Send& send) {
    while (!stream_.done()) {
      std::string events;
      for (const Completion& piece : ready_pieces()) {
        if (piece.empty() && piece.logprobs.empty() && !piece.finish_reason) continue;
        events += event(envelope(Json::array({choice(piece.index, piece)}), nullptr));
      }
      if (!events.empty()) send(events);
    }
    send((streams_usage_ ? event(envelope(Json::array(), usage())) : "") + event("[DONE]"));
  }

 private:
  struct Choice {
    bool begun = false;
    std::string echo;        // the prompt, if it is to come before the text
    size_t text_offset = 0;  // in characters, of the next token
    int prompt_tokens = 0, cached_tokens = 0;
  };

  static GenerateOptions read_options(const Call& call, const Body& body, Shape shape) {
    GenerateOptions options = shape == kChat ? chat_options(body) : completion_options(body);
    options.cache_salt = cache_salt(body, call.key);
    return options;
  }

  Stream complete(const Body& body) {
    const Inputs prompts(body["prompt"]);
    if (prompts.size() * options_.n > kMaxInputs)
      body["n"].refuse(formatted("times the prompts must be at most {}", kMaxInputs));
    const bool echo = body["echo"].flag();
    choices_.resize(prompts.size() * options_.n);
    Stream stream =
        prompts.texts.empty() ? llm_.stream(prompts.tokens, options_) : llm_.stream(prompts.texts, options_);
    for (size_t i = 0; echo && i < choices_.size(); ++i) {
      const size_t prompt = i / options_.n;
      choices_[i].echo =
          prompts.texts.empty() ? llm_.tokenizer().decode(prompts.tokens[prompt]) : prompts.texts[prompt];
    }
    return stream;
  }

  std::vector<Completion> ready_pieces() {
    if (Clock::now() > next_check_) {
      request_.check_wanted();
      next_check_ = Clock::now() + kPatience;
    }
    std::vector<Completion> pieces;
    while (std::optional<Completion> piece = stream_.next(pieces.empty() ? kPatience : 0ms)) {
      if (completion_tokens_ == 0) statistics_.count_first_token(Clock::now() - request_.arrival);
      completion_tokens_ += std::ssize(piece->tokens);
      choices_[piece->index].prompt_tokens = piece->prompt_tokens;
      choices_[piece->index].cached_tokens = piece->cached_tokens;
      pieces.push_back(std::move(*piece));
    }
    return pieces;
  }

  std::string envelope(Json choices, Json usage) const {
    Json json = Json::object();
    json["id"] = id_;
    json["object"] = shape_ == kText ? "text_completion"
                     : streamed_     ? "chat.completion.chunk"
                                     : "chat.completion";
    json["created"] = created_;
    json["model"] = served_->name;
    json["choices"] = std::move(choices);
    if (!streamed_ || streams_usage_) json["usage"] = std::move(usage);
    return dump(json);
  }

  /// A prompt counts once, however many choices it has.
  Json usage() const {
    int64_t prompt = 0, cached = 0;
    for (size_t i = 0; i < choices_.size(); i += options_.n) {
      prompt += choices_[i].prompt_tokens;
      cached += choices_[i].cached_tokens;
    }
    return {{"prompt_tokens", prompt},
            {"completion_tokens", completion_tokens_},
            {"total_tokens", prompt + completion_tokens_},
            {"prompt_tokens_details", {{"cached_tokens", cached}}}};
  }

  Json choice(int index, const Completion& piece) {
    Choice& state = choices_[index];
    Json json = Json::object();
    json["index"] = index;
    if (shape_ == kChat) {
      json[streamed_ ? "delta" : "message"] = message(piece, !std::exchange(state.begun, true));
    } else {
      json["text"] = std::exchange(state.echo, {}) + piece.content;
    }
    json["logprobs"] = !options_.logprobs ? Json()
                       : shape_ == kChat  ? chat_logprobs(piece)
                                          : text_logprobs(piece, state.text_offset);
    json["finish_reason"] = piece.finish_reason ? Json(finish_reason_name(*piece.finish_reason)) : Json();
    return json;
  }

  Json message(const Reply& piece, bool first) const {
    Json json = Json::object();
    if (first) json["role"] = "assistant";
    if (first || !piece.content.empty())
      json["content"] = piece.content.empty() && !piece.tool_calls.empty() ? Json() : Json(piece.content);
    if (!piece.reasoning.empty()) json["reasoning_content"] = piece.reasoning;
    for (const ToolCall& call : piece.tool_calls) {
      Json& entry = json["tool_calls"].emplace_back();
      if (streamed_) entry["index"] = call.index;
      if (!call.id.empty()) {
        entry["id"] = call.id;
        entry["type"] = "function";
        entry["function"]["name"] = call.name;
      }
      entry["function"]["arguments"] = call.arguments;
    }
    return json;
  }

  static float logprob(const TokenScore& score) { return std::max(score.log_probability, kImpossible); }
  std::string bytes(const TokenScore& score) const { return llm_.tokenizer().token_bytes(score.token); }

  Json chat_logprobs(const Completion& piece) const {
    const auto describe = [&](const TokenScore& score) -> Json {
      const std::string token = bytes(score);
      return {{"token", token},
              {"logprob", logprob(score)},
              {"bytes", std::vector<uint8_t>(token.begin(), token.end())}};
    };
    Json content = Json::array();
    for (const TokenScores& scores : piece.logprobs) {
      Json& likeliest = content.emplace_back(describe(scores.chosen))["top_logprobs"] = Json::array();
      for (const TokenScore& score : scores.alternatives) likeliest.push_back(describe(score));
    }
    return {{"content", std::move(content)}, {"refusal", nullptr}};
  }

  Json text_logprobs(const Completion& piece, size_t& offset) const {
    Json json;
    for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"})
      json[key] = Json::array();
    for (const TokenScores& scores : piece.logprobs) {
      const std::string token = bytes(scores.chosen);
      json["tokens"].push_back(token);
      json["token_logprobs"].push_back(logprob(scores.chosen));
      json["text_offset"].push_back(offset);
      offset += std::ranges::count_if(token, [](char byte) { return (byte & 0xc0) != 0x80; });
      Json& likeliest = json["top_logprobs"].emplace_back(Json::object());
      for (const TokenScore& score : scores.alternatives) likeliest.emplace(bytes(score), logprob(score));
    }
    return json;
  }

  Request request_;
  Statistics& statistics_;
  Lease served_;
  const LLM& llm_;
  Shape shape_;
  GenerateOptions options_;
  bool streamed_, streams_usage_;
  std::string id_;
  int64_t created_ = std::time(nullptr), completion_tokens_ = 0;
  Clock::time_point next_check_ = Clock::now() + kPatience;
  std::vector<Choice> choices_;
  Stream stream_;  // last, since starting it uses the rest
};

Response respond(const Call& call, Answer::Shape shape) {
  const auto answer = std::make_shared<Answer>(call, Body(call.request), shape);
  if (!answer->is_streamed()) return {.body = answer->whole()};
  return {.content_type = "text/event-stream",
          .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}},
          .stream = [answer](const Send& send) { answer->send_events(send); }};
}

}  // namespace

Response chat_completions(const Call& call) { return respond(call, Answer::kChat); }
Response completions(const Call& call) { return respond(call, Answer::kText); }

}  // namespace plancha::server
