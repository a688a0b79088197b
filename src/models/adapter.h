#pragma once

#include <filesystem>

#include "models/network.h"

// LoRA adapters. Each adds scale * b * a to some of a model's matrices, where a has few rows.
namespace plancha::models {

struct LowRankUpdate {
  std::string name;  // as the adapter has it
  Tensor matrix;     // the model's
  Tensor a, b;       // [rank, inputs] and [outputs, rank]
  float scale = 1;
};

struct Adapter {
  std::string name;
  std::vector<LowRankUpdate> updates;
};

/// From a PEFT folder or a GGUF file. Whatever else it would change in the model is refused by name.
Adapter read_adapter(std::string name, const std::filesystem::path& path, const Checkpoint& base);

/// Gives each plan a twin for the steps that use adapters, so that no other step pays for them. There each
/// product is followed by an Experts op, whose experts are the adapters.
void add_adapters(Network& network, std::span<const Adapter> adapters);

}  // namespace plancha::models
