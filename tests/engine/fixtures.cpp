#include "engine/fixtures.h"

#include <cmath>
#include <random>

#include "backends/cpu/cpu.h"
#include "base/error.h"

namespace plancha::test {
namespace {

constexpr int kHidden = 20, kHeads = 4, kHeadDim = 6, kInner = kHeads * kHeadDim, kIntermediate = 27;
constexpr int kMostLayers = 8;  // that get tensors, whatever a config says

struct Maker {
  Checkpoint checkpoint;
  std::mt19937 random;

  void add(const std::string& module, std::vector<int64_t> shape) {
    const bool is_norm = shape.size() == 1;
    std::normal_distribution<float> normal(is_norm ? 1 : 0,
                                           is_norm ? 0.2F : 1.5F / std::sqrt(float(shape.back())));
    std::vector<float> values(is_norm ? shape[0] : shape[0] * shape[1]);
    for (float& value : values) value = normal(random);
    checkpoint.tensors[module + ".weight"] = make_tensor(module, std::move(shape), values);
  }
};

class PretendedRunner : public Runner {
 public:
  PretendedRunner(std::unique_ptr<Runner> real, Rig& rig) : real_(std::move(real)), rig_(rig) {}
  int64_t page_bytes() const override { return real_->page_bytes(); }
  int state_pages() const override { return real_->state_pages(); }
  std::vector<OpTime> profile(bool enabled) override { return real_->profile(enabled); }

  void grow_cache(int pages) override {
    if (pages + rig_.runners() * rig_.runner_pages > rig_.most_pages)
      fail(ErrorKind::kOutOfMemory, "no room for {} pages", pages);
    real_->grow_cache(pages);
  }

  void submit(Batch batch) override {
    if (rig_.submits_until_lost-- == 0) fail(ErrorKind::kDevice, "the device was lost");
    refused_ = rig_.refuses && rig_.refuses(batch);
    if (refused_ && rig_.kind != DeviceKind::kCpu) refuse();
    if (refused_) return;
    EXPECT_LE(++in_flight_, kStepsInFlight);
    rig_.unseen_tokens += int(std::ranges::count_if(batch.tokens, [](int32_t token) { return token < 0; }));
    if (rig_.on_submit) rig_.on_submit(batch);
    real_->submit(std::move(batch));
  }

  StepResult wait() override {
    if (refused_) refuse();
    --in_flight_;
    return real_->wait();
  }

 private:
  void refuse() {
    refused_ = false;
    fail(ErrorKind::kOutOfMemory, "the step was refused");
  }

  std::unique_ptr<Runner> real_;
  Rig& rig_;
  std::shared_ptr<int> presence_ = rig_.presence;
  int in_flight_ = 0;
  bool refused_ = false;
};

class PretendedGpu : public Device {
 public:
  explicit PretendedGpu(Rig& rig) : rig_(rig) {}
  const DeviceDescription& description() const override { return description_; }
  int64_t free_memory() const override { return rig_.free_memory; }
  std::function<double()> bandwidth_probe() override { return real_->bandwidth_probe(); }

  std::unique_ptr<Runner> load(const Program& program, Precision precision) override {
    if (rig_.loads_to_fail-- > 0) fail(ErrorKind::kDevice, "the device is still away");
    return std::make_unique<PretendedRunner>(real_->load(program, precision), rig_);
  }

 private:
  Rig& rig_;
  std::unique_ptr<Device> real_ = cpu::open({.threads = 1});
  DeviceDescription description_{.id = "gpu", .name = "pretended", .kind = rig_.kind, .step_rows = 24};
};

}  // namespace

Checkpoint tiny_llama(std::string_view settings, std::string_view type, int seed) {
  const std::string config = formatted(
      R"({{"model_type": "{}", "hidden_size": {}, "num_attention_heads": {}, "num_key_value_heads": 2,
           "head_dim": {}, "intermediate_size": {}, "num_hidden_layers": 2, "vocab_size": {},
           "max_position_embeddings": 400 {}}})",
      type, kHidden, kHeads, kHeadDim, kIntermediate, kVocabulary, settings);
  Maker maker{{"tiny", Config::parse(config, "config.json")}, std::mt19937(seed)};
  for (const char* table : {"model.embed_tokens", "lm_head"}) maker.add(table, {kVocabulary, kHidden});
  maker.add("model.norm", {kHidden});
  for (int index = 0; index < std::min(maker.checkpoint.config.get<int>("num_hidden_layers"), kMostLayers);
       ++index) {
    const std::string layer = formatted("model.layers.{}.", index);
    if (type == "qwen3")
      for (const char* norm : {"self_attn.q_norm", "self_attn.k_norm"}) maker.add(layer + norm, {kHeadDim});
    for (const char* norm : {"input_layernorm", "post_attention_layernorm"})
      maker.add(layer + norm, {kHidden});
    maker.add(layer + "self_attn.q_proj", {kInner, kHidden});
    for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"})
      maker.add(layer + name, {2 * kHeadDim, kHidden});
    maker.add(layer + "self_attn.o_proj", {kHidden, kInner});
    for (const char* name : {"mlp.gate_proj", "mlp.up_proj"})
      maker.add(layer + name, {kIntermediate, kHidden});
    maker.add(layer + "mlp.down_proj", {kHidden, kIntermediate});
  }
  return std::move(maker.checkpoint);
}

Checkpoint tiny_mixed(int window, int window_layers, int context) {
  return tiny_llama(formatted(R"(, "use_sliding_window": true, "sliding_window": {}, "max_window_layers": 1,
                                 "num_hidden_layers": {}, "max_position_embeddings": {})",
                              window, 1 + window_layers, context),
                    "qwen3");
}

Checkpoint tiny_long_rope() {
  return tiny_llama(R"(, "rope_scaling": {"rope_type": "longrope", "original_max_position_embeddings": 60,
                                         "short_factor": [1, 1, 1], "long_factor": [2, 3, 4]})");
}

Checkpoint tiny_t5() {
  const std::string config = formatted(
      R"({{"model_type": "t5", "d_model": {}, "num_heads": {}, "d_kv": {}, "d_ff": {}, "num_layers": 2,
           "vocab_size": {}, "tie_word_embeddings": false}})",
      kHidden, kHeads, kHeadDim, kIntermediate, kVocabulary);
  Maker maker{{"tiny", Config::parse(config, "config.json")}};
  for (const char* table : {"shared", "lm_head"}) maker.add(table, {kVocabulary, kHidden});
  for (const std::string stack : {"encoder", "decoder"}) {
    maker.add(stack + ".final_layer_norm", {kHidden});
    maker.add(stack + ".block.0.layer.0.SelfAttention.relative_attention_bias", {32, kHeads});
    const int attentions = stack == "encoder" ? 1 : 2;
    for (int layer = 0; layer < 2; ++layer) {
      for (int part = 0; part <= attentions; ++part) {
        const std::string path = formatted("{}.block.{}.layer.{}.", stack, layer, part);
        maker.add(path + "layer_norm", {kHidden});
        if (part == attentions) {
          maker.add(path + "DenseReluDense.wi", {kIntermediate, kHidden});
          maker.add(path + "DenseReluDense.wo", {kHidden, kIntermediate});
        } else {
          const std::string attention = path + (part == 0 ? "SelfAttention." : "EncDecAttention.");
          for (const char* name : {"q", "k", "v"}) maker.add(attention + name, {kInner, kHidden});
          maker.add(attention + "o", {kHidden, kInner});
        }
      }
    }
  }
  return std::move(maker.checkpoint);
}

Tokens random_tokens(int count, int seed) {
  std::mt19937 random(seed);
  Tokens tokens(count);
  for (int32_t& token : tokens) token = int32_t(random() % kVocabulary);
  return tokens;
}

Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Tokens without_last(Tokens tokens, int count) {
  tokens.resize(tokens.size() - count);
  return tokens;
}

std::unique_ptr<Device> pretended_gpu(Rig& rig) { return std::make_unique<PretendedGpu>(rig); }

std::unique_ptr<engine::Engine> start(const Checkpoint& checkpoint, const Settings& setup) {
  const auto open = [gpu = setup.gpu](const Program&) {
    return gpu ? pretended_gpu(*gpu) : cpu::open({.threads = 1});
  };
  models::Network network = models::build_network(checkpoint, {});
  const int64_t page_bytes =
      cpu::open({.threads = 1})->load(network.program, Precision::kFloat32)->page_bytes();
  std::optional<models::Network> draft;
  if (setup.draft) draft = models::build_network(*setup.draft, {});
  return std::make_unique<engine::Engine>(
      std::move(network), std::move(draft), open({}),
      engine::EngineOptions{open,
                            {Precision::kFloat32, setup.pages * page_bytes, setup.max_sequences,
                             setup.prompt_lookup, setup.whole_pages},
                            setup.max_queue});
}

std::vector<engine::Job> jobs_for(const engine::Engine& engine, std::vector<Tokens> prompts,
                                  const GenerateOptions& options) {
  auto jobs =
      engine::prompt_jobs(engine, std::move(prompts), engine::make_rules(options, {}, kVocabulary), {});
  for (engine::Job& job : jobs) job.stream = 0;  // as each would have alone
  return jobs;
}

std::vector<Generated> finish(const engine::Ticket& ticket, size_t jobs) {
  std::vector<Generated> results(jobs);
  while (jobs > 0) {
    const auto events = ticket.take(engine::Clock::now() + std::chrono::seconds(60));
    if (events.empty()) throw std::runtime_error("the engine has stalled");
    for (const engine::Event& event : events) {
      results[event.job].tokens.push_back(event.choice.chosen.token);
      results[event.job].cached = event.cached_tokens;
      if (event.finish) --jobs;
    }
  }
  return results;
}

std::vector<Generated> generate(engine::Engine& engine, std::vector<Tokens> prompts,
                                const GenerateOptions& options) {
  const size_t count = prompts.size();
  return finish(engine.submit(jobs_for(engine, std::move(prompts), options)), count);
}

Tokens generate_alone(const Checkpoint& checkpoint, const Tokens& prompt, const GenerateOptions& options) {
  return generate(*start(checkpoint), {prompt}, options).front().tokens;
}

Metrics settled(engine::Engine& engine) {
  engine.call([](Device&, engine::Scheduler&) {});
  return engine.metrics();
}

}  // namespace plancha::test
