#include "server/generation.h"

#include <set>

#include "server/output.h"

namespace plancha::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kPatience = 100ms;  // between looks at whether the client is still there
constexpr auto kLongSilence = 10s;
constexpr size_t kLongWrite = 64 << 10;

/// One request's work in the engine.
class Generation {
 public:
  Generation(const Call& call, GenerationRequest asked, std::shared_ptr<Writer> writer)
      : request_(call.request),
        statistics_(call.statistics),
        asked_(std::move(asked)),
        writer_(std::move(writer)),
        usage_{.start = Clock::now()} {
    asked_.options.cache_salt = asked_.cache_salt;
    asked_.options.lora = asked_.served->lora;
    if (asked_.options.max_new_tokens != 0) {
      stream_.emplace(std::visit([this](const auto& prompt) { return start(prompt); }, asked_.prompt));
    }
  }

  std::string whole() {
    std::map<int, Completion> replies;
    while (!done()) {
      for (const Completion& piece : ready_pieces()) replies[piece.index].append(piece);
    }
    for (const auto& [index, reply] : replies) writer_->add(reply, usage_);
    writer_->finish(usage_);
    return std::move(writer_->output);
  }

  /// Whatever is ready goes out together, so a slow client costs fewer writes.
  void send_events(const Send& send) {
    auto last_sent = Clock::now();
    const auto flush = [&] {
      send(std::exchange(writer_->output, {}));
      last_sent = Clock::now();
    };
    while (!done()) {
      if (!writer_->output.empty()) flush();
      for (const Completion& piece : ready_pieces()) {
        writer_->add(piece, usage_);
        if (writer_->output.size() > kLongWrite) flush();
      }
      if (writer_->output.empty() && Clock::now() > last_sent + kLongSilence) writer_->reassure();
    }
    writer_->finish(usage_);
    flush();
  }

 private:
  Stream start(const auto& prompt) const { return asked_.llm.stream(prompt, asked_.options); }
  Stream start(const Gaps& gaps) const {
    return asked_.llm.fill_in(gaps.prefixes, gaps.suffix, asked_.options);
  }

  bool done() const { return stream_ ? stream_->done() : !counted_.empty(); }

  std::vector<Completion> ready_pieces() {
    if (Clock::now() > next_check_) {
      request_.check_wanted();
      next_check_ = Clock::now() + kPatience;
    }
    std::vector<Completion> pieces = stream_ ? std::vector<Completion>() : empty_replies();
    while (std::optional piece = stream_ ? stream_->next(pieces.empty() ? kPatience : 0ms) : std::nullopt)
      pieces.push_back(std::move(*piece));
    for (const Completion& piece : pieces) count(piece);
    if (asked_.reasoning_budget && !done()) keep_budget(pieces);
    return pieces;
  }

  std::vector<Completion> empty_replies() const {
    std::vector<Completion> replies;
    for (const Tokens& prompt : std::get<std::vector<Tokens>>(asked_.prompt)) {
      for (int copy = 0; copy < asked_.options.n; ++copy) {
        Completion& reply = replies.emplace_back();
        reply.index = int(replies.size()) - 1;
        reply.finish_reason = FinishReason::kLength;
        reply.prompt_tokens = int(prompt.size());
      }
    }
    return replies;
  }

  void count(const Completion& piece) {
    if (usage_.generated == 0 && !piece.tokens.empty()) {
      usage_.first_token = Clock::now();
      statistics_.count_first_token(usage_.first_token - request_.arrival);
    }
    usage_.generated += std::ssize(piece.tokens);
    if (piece.index % asked_.options.n != 0 || !counted_.insert(piece.index).second) return;
    usage_.prompt += piece.prompt_tokens;
    usage_.cached += piece.cached_tokens;
  }

  /// Past the budget, the reply goes on from a message whose reasoning is closed.
  void keep_budget(const std::vector<Completion>& pieces) {
    for (const Completion& piece : pieces) reply_.append(piece);
    if (!reply_.content.empty() || !reply_.tool_calls.empty()) return asked_.reasoning_budget.reset();
    if (reply_.reasoning.empty() || usage_.generated < *asked_.reasoning_budget) return;
    asked_.reasoning_budget.reset();
    stream_->cancel();
    auto& conversation = std::get<Conversation>(asked_.prompt);
    conversation.messages.back() = ',';
    conversation.messages +=
        dump({{"role", "assistant"}, {"reasoning_content", reply_.reasoning}, {"content", ""}}) + "]";
    conversation.variables = with_member(conversation.variables, "enable_thinking", "false");
    conversation.continue_final_message = true;
    if (asked_.options.max_new_tokens) *asked_.options.max_new_tokens -= int(usage_.generated);
    stream_ = start(conversation);
  }

  Request request_;
  Statistics& statistics_;
  GenerationRequest asked_;
  std::shared_ptr<Writer> writer_;
  Usage usage_;
  std::set<int> counted_;  // choices whose prompts are in the usage
  Reply reply_;            // so far, while there is a budget to keep
  Clock::time_point next_check_ = Clock::now() + kPatience;
  std::optional<Stream> stream_;  // none if no tokens are wanted
};

}  // namespace

GenerationRequest::GenerationRequest(const Call& call, const Body& body)
    : served(call.lease(body, "generation")),
      llm(std::get<LLM>(served->handle)),
      streamed(body["stream"].flag()),
      cache_salt(server::cache_salt(body.root(), call.key)) {}

Response generate(const Call& call, GenerationRequest request, std::shared_ptr<Writer> writer) {
  const bool streamed = request.streamed;
  const auto generation = std::make_shared<Generation>(call, std::move(request), writer);
  if (!streamed) return {.body = generation->whole()};
  return {.content_type = std::string(writer->stream_type()),
          .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}},
          .stream = [generation](const Send& send) { generation->send_events(send); },
          .last_event =
              [writer](const ApiError& error) {
                writer->fail(error);
                return writer->output;
              }};
}

}  // namespace plancha::server
