#include "plancha/model.h"

#include <algorithm>

#include "api/arrays.h"
#include "api/loading.h"
#include "base/error.h"
#include "engine/given_rows.h"
#include "engine/jobs.h"
#include "models/given_embeddings.h"

namespace plancha {
namespace {

using engine::Job;

Checkpoint checkpoint_in_memory(const std::string& config, std::span<const Array> weights,
                                const LoadOptions& options) {
  Checkpoint checkpoint{.name = "the given weights", .config = Config::parse(config, "the given config")};
  override_config(checkpoint, options);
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

}  // namespace

Model::Model(const std::string& model, Task task, const LoadOptions& options)
    : loaded_(std::make_shared<LoadedModel>(open_model(model, options),
                                            models::BuildOptions{.task = task, .given_embeddings = true},
                                            options)) {}

Model::Model(const std::string& config, std::span<const Array> weights, Task task, const LoadOptions& options)
    : loaded_(std::make_shared<LoadedModel>(checkpoint_in_memory(config, weights, options),
                                            models::BuildOptions{.task = task, .given_embeddings = true},
                                            options)) {}

const ModelInfo& Model::info() const { return loaded_->info; }

Metrics Model::metrics() const { return loaded_->engine->metrics(); }

std::vector<Forward> Model::forward(std::span<const Input> given, bool hidden_states,
                                    const ProgressCallback& progress) const {
  if (given.empty()) fail(ErrorKind::kInvalidArgument, "the batch is empty");
  engine::Engine& engine = *loaded_->engine;
  engine.check_queue();
  const models::Network& network = engine.network();
  std::vector<Input> inputs;
  for (const Input& input : given) inputs.push_back(engine::with_placeholders(network, input));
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

Matrix Model::input_embeddings(std::span<const int32_t> tokens, bool stored) const {
  engine::check_ids(tokens, info().vocab_size, "token id");
  return models::look_up_embeddings(loaded_->engine->network(), tokens, stored);
}

}  // namespace plancha
