#include "plancha/model.h"

#include <algorithm>

#include "api/arrays.h"
#include "api/stream.h"
#include "base/error.h"
#include "engine/lockstep.h"

namespace plancha {
namespace {

using engine::Job;

Checkpoint checkpoint_in_memory(const std::string& config, std::span<const Array> weights) {
  Checkpoint checkpoint{.name = "the given weights", .config = Config::parse(config, "the given config")};
  // Copied, since they are read again if the device fails.
  for (const auto& [name, view] : borrow_arrays(weights)) {
    std::vector<std::byte> scratch;
    const std::byte* data = view.source->read(0, view.rows(), scratch);
    checkpoint.tensors.emplace(name, make_tensor(name, view.format, view.shape, {data, data + view.bytes()}));
  }
  return checkpoint;
}

// A stack's hidden states, or the last of them alone.
std::vector<Value> states_of(const models::Stack& stack, bool all) {
  return all ? stack.hidden_states : std::vector{stack.hidden_states.back()};
}

std::vector<Forward> run_encoder(engine::Engine& engine, std::span<const Input> inputs, bool hidden_states,
                                 const std::function<void()>& tick) {
  std::vector<Job> jobs;
  std::vector<size_t> places;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Job job = engine::reading_job(engine, inputs[i]);
    if (inputs[i].past > 0) continue;
    job.tokens.clear();
    job.prompt_length = 0;
    job.readout = {states_of(*engine.network().encoder, hidden_states), 0, Output{}};
    jobs.push_back(std::move(job));
    places.push_back(i);
  }
  std::vector<Forward> results(inputs.size());
  if (jobs.empty()) return results;
  auto values = engine::read_values(engine.submit(std::move(jobs)), tick);
  for (size_t i = 0; i < places.size(); ++i) {
    results[places[i]].encoder_last_hidden_state = values[i].back();
    if (hidden_states) results[places[i]].encoder_hidden_states = std::move(values[i]);
  }
  return results;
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

std::vector<Job> token_jobs(const LoadedModel& model, std::vector<Tokens> prompts,
                            const GenerateOptions& options) {
  if (!options.stop.empty() || options.constrained())
    fail(ErrorKind::kInvalidArgument,
         "stop strings, JSON schemas, regex and choices need a tokenizer: use LLM");
  if (!own_stop_strings(model, options).empty())
    model.generation.refuse("stop_strings", "needs a tokenizer: use LLM, or give the end tokens instead",
                            ErrorKind::kUnsupported);
  return generation_jobs(model, std::move(prompts), options);
}

}  // namespace

Model::Model(const std::string& model, Task task, const LoadOptions& options)
    : loaded_(
          std::make_shared<LoadedModel>(open_model(model, options), models::BuildOptions{task}, options)) {}

Model::Model(const std::string& config, std::span<const Array> weights, Task task, const LoadOptions& options)
    : loaded_(std::make_shared<LoadedModel>(checkpoint_in_memory(config, weights), models::BuildOptions{task},
                                            options)) {}

const ModelInfo& Model::info() const { return loaded_->info; }

Metrics Model::metrics() const { return loaded_->engine->metrics(); }

std::vector<Forward> Model::forward(std::span<const Input> inputs, bool hidden_states,
                                    const ProgressCallback& progress) const {
  if (inputs.empty()) fail(ErrorKind::kInvalidArgument, "the batch is empty");
  engine::Engine& engine = *loaded_->engine;
  engine.check_queue();
  const models::Network& network = engine.network();
  const models::Stack& stack = network.last_stack();
  const bool extracts = network.task == Task::kFeatureExtraction,
             two_stacks = network.encoder && network.decoder;
  const Progress state{"running"};
  const auto tick = ticker(progress, state);
  std::vector<Forward> results =
      two_stacks ? run_encoder(engine, inputs, hidden_states, tick) : std::vector<Forward>(inputs.size());

  std::vector<Job> jobs;
  std::vector<Forward*> places;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (two_stacks && inputs[i].decoder_tokens.empty()) continue;
    places.push_back(&results[i]);
    Job& job = jobs.emplace_back(engine::reading_job(engine, inputs[i]));
    if (hidden_states || extracts) job.readout.values = states_of(stack, hidden_states);
    if (stack.head) job.readout.values.push_back(*stack.head);
    if (extracts || network.task == Task::kSequenceClassification)
      job.readout.pooled = engine::classified_token(network, job);
  }
  if (jobs.empty()) return results;

  auto read = engine::read_values(engine.submit(std::move(jobs)), tick);
  for (size_t i = 0; i < places.size(); ++i) {
    std::vector<Matrix>& values = read[i];
    if (stack.head) {
      (extracts ? places[i]->pooler_output : places[i]->logits) = std::move(values.back());
      values.pop_back();
    }
    if (extracts) places[i]->last_hidden_state = values.back();
    if (!hidden_states) continue;
    for (Matrix& state : values)
      for (float& value : state.values)
        value *= &state == &values.back() ? network.last_hidden_scale : network.hidden_scale;
    places[i]->hidden_states = std::move(values);
  }
  return results;
}

Stream Model::stream(std::vector<Tokens> prompts, const GenerateOptions& options) const {
  return Stream(generate_tokens(loaded_, token_jobs(*loaded_, std::move(prompts), options)));
}

std::vector<Completion> Model::generate(std::vector<Tokens> prompts, const GenerateOptions& options,
                                        const Hooks& hooks) const {
  std::vector<Job> jobs = token_jobs(*loaded_, std::move(prompts), options);
  const auto rules = jobs.front().rules;
  const Progress state{"generating"};
  const auto tick = ticker(hooks.progress, state);
  if (rules->beams > 1) {
    engine::BeamSearch search(*loaded_->engine, std::move(jobs), hooks);
    for (; !search.done(); tick()) search.step(tick);
    return search.results();
  }
  if (hooks.logits_processor || hooks.stopping_criteria)
    return engine::generate_in_lockstep(*loaded_->engine, jobs, hooks, tick);
  const size_t rows = jobs.size() * rules->n;
  Stream stream(generate_tokens(loaded_, std::move(jobs)));
  return hooks.streamer ? stream_steps(std::move(stream), rows, rules->pad_token, hooks)
                        : stream.collect(hooks.progress);
}

}  // namespace plancha
