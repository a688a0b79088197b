#pragma once

#include "checkpoint/config.h"
#include "checkpoint/tensor.h"

// Quantised safetensors: what a config's quantization_config says, and the weights that follow from it.
namespace plancha {

/// Only what the tensors cannot say for themselves. One model may mix widths, and leave layers unquantised.
struct Scheme {
  enum Method { kFp8, kAwq, kGptq, kCompressedTensors, kModelOpt, kMxfp4 };
  Method method;
  std::vector<int64_t> block_rows, group_columns;  // the sizes that may share a scale
  bool zeros_less_one = false;                     // GPTQ's first format
  bool conv1d = false;                             // GPT-2, whose float matrices are transposed
};

/// The quantization_config, of the whole model or of its text model.
std::optional<Config> find_scheme(const Config& config);
Config without_scheme(const Config& config);
/// With ModelOpt's own file as its quantization_config, unless it has one.
Config with_model_opt(const Config& config, const Config& file);

/// Empty for a model that is not quantised. Throws if it is in a way that we cannot read.
std::optional<Scheme> read_scheme(const Config& config);

/// Replaces each quantised layer's tensors with one NAME.weight. `model` is for messages.
Tensors assemble(Tensors stored, const Scheme& scheme, std::string_view model);

}  // namespace plancha
