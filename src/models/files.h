#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf.h"
#include "checkpoint/recipe.h"

// What the families know of a model's files.
namespace plancha::models {

/// Refuses a model whose config.json shows that it cannot run, so that its weights need not be fetched.
void check_supported(const Config& config);
/// The same of a folder or a GGUF file, for OpenOptions::check.
void check_stored(const Checkpoint& stored);

/// The defaults of generation. Older checkpoints keep them in config.json.
Config generation_config(const Checkpoint& checkpoint);

/// open_checkpoint, with a GGUF file's settings and tensors under Hugging Face's names.
Checkpoint read_model(const std::string& model, const OpenOptions& options = {});
/// Of a GGUF file as open_checkpoint gives it. Q and K rows come back in Hugging Face's order. There may
/// be a "rope_freqs.weight", [head_dim / 2], by which each RoPE frequency is divided.
Checkpoint from_gguf(Checkpoint stored);

struct GgufOptions {
  std::optional<Recipe> recipe;
  std::optional<Format> format;  // of the matrices that no recipe quantises; by default as stored
};

/// The vocabulary is Checkpoint::vocabulary. A setting that GGUF cannot record is an error.
GgufFile to_gguf(const Checkpoint& checkpoint, const GgufOptions& options);

}  // namespace plancha::models
