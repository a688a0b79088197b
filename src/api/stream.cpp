#include "api/stream.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "engine/adapters.h"
#include "engine/lockstep.h"

namespace plancha {
namespace {

using engine::Clock;
using namespace std::chrono_literals;

constexpr auto kTick = 100ms;

template <class T>
void extend(std::vector<T>& items, const std::vector<T>& more) {
  items.insert(items.end(), more.begin(), more.end());
}

// Tokens that the engine generates by itself, whether or not they are being read.
class SampledSource : public Stream::Source {
 public:
  SampledSource(std::shared_ptr<LoadedModel> model, std::vector<engine::Job> jobs)
      : model_(std::move(model)), logprobs_(jobs.front().rules->logprobs), open_(int(jobs.size())) {
    for (const engine::Job& job : jobs) states_.push_back({engine::prompt_tokens(job)});
    ticket_.emplace(model_->engine->submit(std::move(jobs)));
  }

  std::optional<Completion> next(Clock::time_point deadline) override {
    if (ready_.empty())
      for (const engine::Event& event : ticket_->take(deadline)) add(event);
    if (ready_.empty() || cancelled_) return {};
    State& state = states_[ready_.front()];
    ready_.pop_front();
    if (state.piece->finish_reason) close(state);
    return std::exchange(state.piece, {});
  }

  bool done() const override { return open_ == 0 || cancelled_; }

  void stop(int index) override {
    ticket_->stop(index);
    close(states_[index]);
  }

  void cancel() override {
    cancelled_ = true;
    ticket_->cancel();
  }

 private:
  struct State {
    int prompt_tokens;
    bool closed = false;
    std::optional<Completion> piece;  // all that has come since the last one was read
  };

  void add(const engine::Event& event) {
    State& state = states_[event.job];
    if (state.closed) return;
    if (!state.piece) ready_.push_back(event.job);
    Completion& piece = state.piece ? *state.piece : state.piece.emplace();
    piece.index = event.job;
    piece.tokens.push_back(event.choice.chosen.token);
    if (logprobs_) piece.logprobs.push_back(engine::token_scores(event.choice));
    piece.finish_reason = event.finish;
    piece.prompt_tokens = state.prompt_tokens;
    piece.cached_tokens = event.cached_tokens;
  }

  void close(State& state) { open_ -= std::exchange(state.closed, true) ? 0 : 1; }

  std::shared_ptr<LoadedModel> model_;
  std::optional<engine::Ticket> ticket_;
  bool logprobs_;
  int open_;
  std::vector<State> states_;
  std::deque<int> ready_;
  std::atomic<bool> cancelled_ = false;
};

// A search goes on only while it is being waited for, and its results come whole at the end.
class BeamSource : public Stream::Source {
 public:
  BeamSource(std::shared_ptr<LoadedModel> model, std::vector<engine::Job> prompts)
      : model_(std::move(model)), search_(*model_->engine, std::move(prompts), {}) {}

  std::optional<Completion> next(Clock::time_point /*deadline*/) override {
    if (!search_.done()) {
      search_.step([] {});
      if (search_.done()) results_ = search_.results();
    }
    if (given_ == results_.size() || cancelled_) return {};
    return std::move(results_[given_++]);
  }

  bool done() const override { return cancelled_ || (search_.done() && given_ == results_.size()); }
  void stop(int /*index*/) override {}
  void cancel() override { cancelled_ = true; }

 private:
  std::shared_ptr<LoadedModel> model_;
  engine::BeamSearch search_;
  std::vector<Completion> results_;
  size_t given_ = 0;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace

std::vector<engine::Job> generation_jobs(const LoadedModel& model, std::vector<Tokens> prompts,
                                         const GenerateOptions& options, const Tokens& more_ends,
                                         const Config* defaults) {
  const Config& settings = defaults ? *defaults : model.generation;
  engine::Rules rules = engine::make_rules(options, settings, model.info.vocab_size);
  for (const int32_t token : more_ends)
    if (token < rules.vocab_size && !rules.ends_with(token)) rules.end_tokens.push_back(token);
  auto jobs = engine::prompt_jobs(*model.engine, std::move(prompts), std::move(rules), settings);
  const int adapter = engine::find_adapter(model.engine->network(), options.lora);
  for (engine::Job& job : jobs) job.cache_salt = options.cache_salt, job.adapter = adapter;
  return jobs;
}

std::vector<std::string> own_stop_strings(const LoadedModel& model, const GenerateOptions& options) {
  if (options.eos_token_ids || options.constrained()) return {};
  return model.generation.get<std::vector<std::string>>("stop_strings", {});
}

std::unique_ptr<Stream::Source> generate_tokens(const std::shared_ptr<LoadedModel>& model,
                                                std::vector<engine::Job> prompts,
                                                const std::function<text::GrammarMatcher()>& constrain) {
  const engine::Rules& rules = *prompts.front().rules;
  if (rules.beams > 1) return std::make_unique<BeamSource>(model, std::move(prompts));
  std::vector<engine::Job> jobs;
  for (const engine::Job& prompt : prompts) {
    for (int copy = 0; copy < rules.n; ++copy) {
      engine::Job& job = jobs.emplace_back(engine::continued(prompt));
      job.stream += copy;
      if (constrain) job.grammar.emplace(constrain()).allowed();
    }
  }
  return std::make_unique<SampledSource>(model, std::move(jobs));
}

std::string_view finish_reason_name(FinishReason reason) {
  return reason == FinishReason::kStop ? "stop" : reason == FinishReason::kLength ? "length" : "tool_calls";
}

void Completion::append(const Completion& piece) {
  Reply::append(piece);
  extend(tokens, piece.tokens);
  extend(logprobs, piece.logprobs);
  index = piece.index;
  finish_reason = piece.finish_reason;
  prompt_tokens = piece.prompt_tokens;
  cached_tokens = piece.cached_tokens;
  score = piece.score;
  stop_string = piece.stop_string;
}

Stream::Stream(std::unique_ptr<Source> source) : source_(std::move(source)) {}
Stream::Stream(Stream&&) noexcept = default;
Stream& Stream::operator=(Stream&&) noexcept = default;
Stream::~Stream() = default;

std::optional<Completion> Stream::next() {
  std::optional<Completion> piece;
  while (!piece && !done()) piece = next(1h);
  return piece;
}

std::optional<Completion> Stream::next(std::chrono::milliseconds timeout) {
  const auto deadline = Clock::now() + std::min<std::chrono::milliseconds>(timeout, 24h);
  while (!done()) {
    std::optional<Completion> piece = source_->next(deadline);
    if (piece || Clock::now() >= deadline) return piece;
  }
  return {};
}

bool Stream::done() const { return source_->done(); }
void Stream::cancel() { source_->cancel(); }

std::vector<Completion> Stream::collect(const ProgressCallback& progress) {
  std::vector<Completion> completions;
  Progress state{"generating"};
  for (auto last_tick = Clock::now(); !done();) {
    if (const auto piece = next(kTick)) {
      completions.resize(std::max<size_t>(completions.size(), piece->index + 1));
      completions[piece->index].append(*piece);
      state.done += std::ssize(piece->tokens);
    }
    if (!progress || Clock::now() - last_tick < kTick) continue;
    last_tick = Clock::now();
    try {
      progress(state);
    } catch (...) {
      cancel();
      throw;
    }
  }
  return completions;
}

}  // namespace plancha
