#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/recipe.h"

// GGUF's names for each family's tensors and settings beside Hugging Face's. Read in both directions.
namespace plancha {

struct GgufTensorName {
  enum Layout {
    kPlain,
    kTable,       // looked up or added, not multiplied by, so never quantised
    kRotated,     // queries or keys, whose rows are interleaved for RoPE if the family says so
    kTransposed,  // Hugging Face stores [inputs, outputs]
  };
  std::string_view gguf, hugging_face;  // without ".weight" or ".bias"; # is the layer
  WeightRole::Kind role = WeightRole::kOther;
  Layout layout = kPlain;
};

struct GgufSetting {
  std::string_view gguf, hugging_face;  // the first follows "ARCHITECTURE."
  enum Kind { kSize, kOptionalSize, kReal } kind = kSize;
};

struct GgufFamily {
  std::string_view architecture;  // also the model_type
  std::string_view model_class, prefix;
  bool interleaved_rope;
  std::vector<GgufSetting> settings;
  std::vector<GgufTensorName> tensors;
};

/// Null if there is none.
const GgufFamily* find_gguf_family(std::string_view architecture);

struct RenamedTensor {
  std::string name;
  const GgufTensorName* entry;
  int layer;
};

std::optional<RenamedTensor> name_from_gguf(const GgufFamily& family, std::string_view name);
/// Takes the name with or without the base model's prefix.
std::optional<RenamedTensor> name_for_gguf(const GgufFamily& family, std::string_view name);

/// GGUF's Llama rotates elements 2i and 2i + 1 of a head, where Hugging Face's rotates i and i + head_dim
/// / 2.
enum class RopeOrder { kHalves, kInterleaved };
/// A query or key projection's weight or bias in the other order, `wanted`.
Tensor reorder_for_rope(const Tensor& tensor, int64_t head_dim, RopeOrder wanted);

}  // namespace plancha
