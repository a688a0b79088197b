#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf.h"
#include "checkpoint/recipe.h"

// Between a GGUF file's metadata and tensor names, as llama.cpp has them, and a Checkpoint.
namespace plancha {

/// If only the vocabulary is needed, an unknown architecture or a file without tensors is no error.
Checkpoint from_gguf(const GgufFile& file, bool need_weights = true);

struct GgufOptions {
  std::optional<Recipe> recipe;
  std::optional<Format> format;  // of the matrices that no recipe quantises; by default as stored
  // What only the model's own code can work out.
  std::vector<float> rope_divisors;
  std::vector<std::string> labels;
  std::string_view pooling;  // of an embedder: one of kGgufPoolings
};

/// The vocabulary is Checkpoint::vocabulary. A setting that GGUF cannot record is an error.
GgufFile to_gguf(const Checkpoint& checkpoint, const GgufOptions& options);

/// Null if the file has none.
std::shared_ptr<const GgufVocabulary> read_gguf_vocabulary(const Config& metadata);
void write_gguf_vocabulary(const GgufVocabulary& vocabulary, nlohmann::json& metadata);

/// GGUF's name for a setting, and Hugging Face's.
using KeyPair = std::pair<std::string_view, std::string_view>;
constexpr std::array<KeyPair, 5> kGgufSamplingKeys = {
    {{"general.sampling.temp", "temperature"},
     {"general.sampling.top_k", "top_k"},
     {"general.sampling.top_p", "top_p"},
     {"general.sampling.min_p", "min_p"},
     {"general.sampling.penalty_repeat", "repetition_penalty"}}};
constexpr std::array<KeyPair, 6> kGgufRopeKeys = {
    {{"rope.scaling.factor", "factor"},
     {"rope.scaling.original_context_length", "original_max_position_embeddings"},
     {"rope.scaling.yarn_attn_factor", "attention_factor"},
     {"rope.scaling.yarn_beta_fast", "beta_fast"},
     {"rope.scaling.yarn_beta_slow", "beta_slow"},
     {"rope.scaling.yarn_truncate", "truncate"}}};
/// sentence-transformers' name for each pooling_type from 1 on.
constexpr std::array<std::string_view, 3> kGgufPoolings = {"mean", "cls", "lasttoken"};

}  // namespace plancha
