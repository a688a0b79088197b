#pragma once

#include <gmock/gmock.h>

#include "engine/jobs.h"

namespace plancha::test {

constexpr int kVocabulary = 61;

/// A seeded random model with two layers. `settings` are more keys for its config, each after a comma.
Checkpoint tiny_llama(std::string_view settings = "", std::string_view type = "llama", int seed = 1);
/// A full layer, and then some with a window.
Checkpoint tiny_mixed(int window, int window_layers, int context = 400);
/// Its rotary table changes past 60 tokens.
Checkpoint tiny_long_rope();
Checkpoint tiny_t5();

Tokens random_tokens(int count, int seed);
Tokens joined(Tokens first, const Tokens& second);
Tokens without_last(Tokens tokens, int count);

/// What a pretended GPU does wrong, and what it has seen.
struct Rig {
  DeviceKind kind = DeviceKind::kSoftwareGpu;
  int64_t free_memory = int64_t(1) << 30;
  int most_pages = 1 << 20;
  int runner_pages = 0;                                     // of those, what each runner takes besides
  std::shared_ptr<int> presence = std::make_shared<int>();  // each runner holds it
  std::atomic<int> submits_until_lost = -1;
  std::atomic<int> loads_to_fail = 0;
  std::atomic<int> unseen_tokens = 0;             // that went from one step to the next on the device
  std::function<void(const Batch&)> on_submit{};  // on the engine's thread
  std::function<bool(const Batch&)> refuses{};    // when it is queued, or when it runs if `kind` is the CPU

  int runners() const { return int(presence.use_count()) - 1; }
};

/// The CPU back end, described as a GPU with steps of 24 rows, so that the engine runs ahead.
std::unique_ptr<Device> pretended_gpu(Rig& rig);

struct Settings {
  Rig* gpu = nullptr;  // or the CPU
  int pages = 0;       // of the cache; 0 for plenty
  int max_sequences = 256, max_queue = 0;
  bool prompt_lookup = false, whole_pages = false;
  std::optional<Checkpoint> draft;
};

/// In float32.
std::unique_ptr<engine::Engine> start(const Checkpoint& checkpoint, const Settings& setup = {});

struct Generated {
  Tokens tokens;
  int cached = 0;
};

std::vector<engine::Job> jobs_for(const engine::Engine& engine, std::vector<Tokens> prompts,
                                  const GenerateOptions& options);
std::vector<Generated> finish(const engine::Ticket& ticket, size_t jobs);
std::vector<Generated> generate(engine::Engine& engine, std::vector<Tokens> prompts,
                                const GenerateOptions& options);
/// By a new engine on the CPU, with no other sequence, cached prefix or speculation.
Tokens generate_alone(const Checkpoint& checkpoint, const Tokens& prompt, const GenerateOptions& options);

/// Waits until the engine has nothing to do.
Metrics settled(engine::Engine& engine);

inline auto fails_with(ErrorKind kind, const std::string& words) {
  return testing::Throws<Error>(testing::AllOf(testing::Property(&Error::kind, kind),
                                               testing::Property(&Error::what, testing::HasSubstr(words))));
}

}  // namespace plancha::test
