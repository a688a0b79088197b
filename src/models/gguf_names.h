#pragma once

#include <functional>
#include <optional>
#include <string>

#include "checkpoint/recipe.h"

// GGUF's names for a family's tensors and settings beside Hugging Face's. Read in both directions.
namespace plancha::models {

struct GgufTensorName {
  enum Layout {
    kPlain,
    kTable,        // looked up or added, not multiplied by, so never quantised
    kInterleaved,  // queries or keys, whose rows GGUF interleaves for RoPE
    kPlusOne,      // a norm whose weight Hugging Face stores less 1
    kBare,         // Hugging Face's name has no ".weight"
    kTransposed,   // Hugging Face stores [inputs, outputs]
    kWhole,        // neither name is followed by ".weight" or ".bias"
    kStack,        // likewise, for a matrix an expert
    kTaps,         // a convolution's, [channels, taps], which Hugging Face stores as [channels, 1, taps]
  };
  std::string gguf, hugging_face;  // without ".weight" or ".bias"; # is the layer
  WeightRole::Kind role = WeightRole::kOther;
  Layout layout = kPlain;
  std::function<Tensor(const Tensor&)> view;  // what else differs, in the direction that the file is going
};

struct GgufSetting {
  std::string_view gguf, hugging_face;  // the first follows "ARCHITECTURE."
  enum Kind { kSize, kOptionalSize, kReal, kOptionalReal } kind = kSize;
};

struct GgufImport;
struct GgufExport;

/// How GGUF stores a family.
struct GgufForm {
  std::string_view architecture;  // empty if it does not
  std::string_view model_class, prefix;
  std::vector<GgufSetting> settings;
  std::vector<GgufTensorName> tensors;
  std::vector<std::string_view> end_tokens;  // that a file may not name as such
  // What the tables cannot say. These run after the settings, and before the tensors are renamed.
  std::function<void(GgufImport&)> read;
  std::function<void(GgufExport&)> write;

  /// Replaces any entry of the same GGUF name.
  void name_tensors(std::initializer_list<GgufTensorName> names);
  /// Removes the settings and tensors of these GGUF names.
  void leave_out(std::initializer_list<std::string_view> names);
};

/// The sizes that every architecture has, under transformers' usual keys.
std::vector<GgufSetting> usual_settings();

struct RenamedTensor {
  std::string name;
  const GgufTensorName* entry;
  int layer;
};

std::optional<RenamedTensor> name_from_gguf(const GgufForm& form, std::string_view name);
/// Takes the name with or without the base model's prefix.
std::optional<RenamedTensor> name_for_gguf(const GgufForm& form, std::string_view name);

/// scale * (tensor + addend), in float32.
Tensor adjusted(const Tensor& tensor, float addend, float scale = 1);
/// The rows of a matrix, or the elements of a vector, in another order.
Tensor reordered(const Tensor& tensor, const std::function<int64_t(int64_t)>& source_row);

/// GGUF's Llama rotates elements 2i and 2i + 1 of a head, and Hugging Face's i and i + head_dim / 2.
enum class RopeOrder { kHalves, kInterleaved };
/// A query or key projection's weight or bias in the other order, `wanted`.
Tensor reorder_for_rope(const Tensor& tensor, int64_t head_dim, RopeOrder wanted);

}  // namespace plancha::models
