// Model's generation: transformers' generate(), with its hooks and stop strings.
#include <algorithm>

#include "api/stream.h"
#include "base/error.h"
#include "engine/given_rows.h"
#include "engine/lockstep.h"
#include "plancha/model.h"

namespace plancha {
namespace {

// As transformers has them: a sequence ends with the token that completes one, which may start in the prompt.
struct StopStrings {
  Tokenizer tokenizer;
  std::vector<std::string> texts;
  std::vector<Tokens> prompts;

  bool end(size_t prompt, std::span<const int32_t> generated) const {
    const size_t longest = std::ranges::max(texts, {}, &std::string::size).size();
    std::string before;
    for (const auto tokens : {generated.first(generated.size() - 1), std::span(prompts[prompt])})
      for (auto token = tokens.rbegin(); token != tokens.rend() && before.size() < longest; ++token)
        before.insert(0, tokenizer.token_bytes(*token));
    const std::string whole = before + tokenizer.token_bytes(generated.back());
    return std::ranges::any_of(texts, [&](const std::string& text) {
      return whole.find(text, before.size() - std::min(before.size(), text.size() - 1)) != whole.npos;
    });
  }
};

// Cuts what the engine has generated ahead, so that stop strings need no step to wait for the caller.
class StoppingSource : public Stream::Source {
 public:
  StoppingSource(std::unique_ptr<Stream::Source> tokens, const StopStrings& stops, int n)
      : tokens_(std::move(tokens)), stops_(stops), n_(n), generated_(stops.prompts.size() * n) {}

  std::optional<Completion> next(engine::Clock::time_point deadline) override {
    std::optional<Completion> piece = tokens_->next(deadline);
    for (size_t used = 0; piece && used < piece->tokens.size();) {
      generated_[piece->index].push_back(piece->tokens[used++]);
      if (!stops_.end(piece->index / n_, generated_[piece->index])) continue;
      tokens_->stop(piece->index);
      piece->tokens.resize(used);
      piece->logprobs.resize(std::min(used, piece->logprobs.size()));
      piece->finish_reason = FinishReason::kStop;
    }
    return piece;
  }

  bool done() const override { return tokens_->done(); }
  void stop(int index) override { tokens_->stop(index); }
  void cancel() override { tokens_->cancel(); }

 private:
  std::unique_ptr<Stream::Source> tokens_;
  const StopStrings& stops_;
  int n_;
  std::vector<Tokens> generated_;
};

Hooks stopping_at(const StopStrings& stops, const Hooks& given) {
  Hooks hooks = given;
  hooks.stopping_criteria = [&](std::span<const Tokens> generated, const Matrix& scores) {
    std::vector<bool> stopped = engine::ask_to_stop(given, generated, scores);
    for (size_t row = 0; row < generated.size(); ++row)
      if (stops.end(row / (generated.size() / stops.prompts.size()), generated[row])) stopped[row] = true;
    return stopped;
  };
  return hooks;
}

// Regroups a stream's pieces into steps, in which every unfinished row has one token.
std::vector<Completion> stream_steps(Stream stream, size_t rows, int32_t pad, const Hooks& hooks) {
  std::vector<Completion> completions(rows);
  const Progress state{"generating"};
  for (size_t step = 0; !stream.done();) {
    const auto piece = stream.next(std::chrono::milliseconds(100));
    if (!piece) ticker(hooks.progress, state)();
    if (piece) completions[piece->index].append(*piece);
    const auto has_token = [&](const Completion& it) { return it.tokens.size() > step; };
    const auto has_arrived = [&](const Completion& it) { return has_token(it) || it.finish_reason; };
    for (; std::ranges::all_of(completions, has_arrived) && std::ranges::any_of(completions, has_token);
         ++step) {
      Tokens tokens;
      for (const Completion& completion : completions)
        tokens.push_back(has_token(completion) ? completion.tokens[step] : pad);
      hooks.streamer(tokens);
    }
  }
  return completions;
}

void refuse_text_options(const LoadedModel& model, const GenerateOptions& options) {
  if (!options.stop.empty() || options.constrained())
    fail(ErrorKind::kInvalidArgument,
         "stop strings, JSON schemas, regex and choices need a tokenizer: use LLM");
  if (!own_stop_strings(model, options).empty())
    model.generation.refuse("stop_strings", "needs a tokenizer: use LLM, or give the end tokens instead",
                            ErrorKind::kUnsupported);
}

// Whether the decoder's prompt has rows that stand for no token.
bool lacks_ids(const models::Network& network, const Input& input) {
  const Tokens& tokens = network.encoder ? input.decoder_tokens : input.tokens;
  return (network.encoder ? input.decoder_embeddings : input.embeddings).rows > 0 &&
         (tokens.empty() || std::ranges::contains(tokens, kNoToken));
}

std::vector<engine::Job> input_jobs(const LoadedModel& model, std::span<const Input> given,
                                    const GenerateOptions& options, const Config& defaults) {
  const engine::Engine& engine = *model.engine;
  const models::Network& network = engine.network();
  std::vector<Input> inputs;
  std::vector<Tokens> prompts;
  for (const Input& input : given) {
    if (!input.token_types.empty() || !input.positions.empty() || input.past != 0)
      fail(ErrorKind::kInvalidArgument, "generation takes no token types, positions or past");
    prompts.push_back(inputs.emplace_back(engine::with_placeholders(network, input)).tokens);
  }
  std::vector<engine::Job> jobs = generation_jobs(model, std::move(prompts), options, {}, &defaults);
  auto rules = std::make_shared<engine::Rules>(*jobs.front().rules);
  rules->sees_prompt = std::ranges::none_of(given, [&](const Input& it) { return lacks_ids(network, it); });
  for (size_t i = 0; i < jobs.size(); ++i) {
    engine::Job& job = jobs[i];
    job.rules = rules;
    if (!inputs[i].decoder_tokens.empty()) engine::start_decoder(job, engine, inputs[i].decoder_tokens);
    engine::give_rows(job, network, inputs[i]);
  }
  return jobs;
}

}  // namespace

Stream Model::stream(std::vector<Tokens> prompts, const GenerateOptions& options) const {
  refuse_text_options(*loaded_, options);
  return Stream(generate_tokens(loaded_, generation_jobs(*loaded_, std::move(prompts), options)));
}

std::vector<Completion> Model::generate(std::vector<Tokens> prompts, const GenerateOptions& options,
                                        const Hooks& hooks) const {
  std::vector<Input> inputs;
  for (Tokens& prompt : prompts) inputs.push_back({std::move(prompt)});
  return generate_from(inputs, options, hooks).completions;
}

Generated Model::generate_from(std::span<const Input> inputs, const GenerateOptions& options,
                               const Hooks& given_hooks, const GenerateExtras& extras) const {
  const bool replaces = !extras.generation_config.empty();
  const Config defaults =
      replaces ? Config::parse(extras.generation_config, "generation_config") : loaded_->generation;
  std::vector<std::string> texts = defaults.get<std::vector<std::string>>("stop_strings", {});
  texts.insert(texts.end(), options.stop.begin(), options.stop.end());
  if (options.constrained() || (!texts.empty() && !extras.tokenizer)) {
    if (!replaces || options.constrained()) refuse_text_options(*loaded_, options);
    if (replaces) fail(ErrorKind::kInvalidArgument, "stop strings need a tokenizer");
    texts.clear();  // the options give end tokens in their place
  }
  if (std::ranges::contains(texts, "")) fail(ErrorKind::kInvalidArgument, "a stop string is empty");

  std::vector<engine::Job> jobs = input_jobs(*loaded_, inputs, options, defaults);
  const auto rules = jobs.front().rules;
  std::optional<StopStrings> stops;
  if (!texts.empty()) {
    stops = {*extras.tokenizer, std::move(texts)};
    for (const engine::Job& job : jobs) stops->prompts.push_back(rules->sees_prompt ? job.tokens : Tokens());
  }
  const Hooks hooks = stops ? stopping_at(*stops, given_hooks) : given_hooks;
  const Progress state{"generating"};
  const auto tick = ticker(hooks.progress, state);
  Generated result;
  const engine::Trace trace{extras.logits ? &result.logits : nullptr,
                            extras.scores ? &result.scores : nullptr};
  if (rules->beams > 1) {
    engine::BeamSearch search(*loaded_->engine, std::move(jobs), hooks, trace);
    for (; !search.done(); tick()) search.step(tick);
    result.completions = search.results();
    result.beam_indices = search.beam_indices();
  } else if (trace || given_hooks.logits_processor || given_hooks.stopping_criteria) {
    result.completions = engine::generate_in_lockstep(*loaded_->engine, jobs, hooks, tick, trace);
  } else {
    const size_t rows = jobs.size() * rules->n;
    std::unique_ptr<Stream::Source> source = generate_tokens(loaded_, std::move(jobs));
    Stream stream(stops ? std::make_unique<StoppingSource>(std::move(source), *stops, rules->n)
                        : std::move(source));
    result.completions = hooks.streamer ? stream_steps(std::move(stream), rows, rules->pad_token, hooks)
                                        : stream.collect(hooks.progress);
  }
  return result;
}

}  // namespace plancha
