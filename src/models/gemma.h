#pragma once

#include "models/decoder.h"

// What the later Gemmas keep of Gemma 2.
namespace plancha::models {

/// Unless layer_types says otherwise, the last layer of each `period` has no window.
Decoder gemma_decoder(Blueprint& blueprint, int period);
GgufForm gemma_gguf(std::string_view architecture, std::string_view model_class,
                    GgufTensorName::Layout norms);
/// GGUF does not store query_pre_attn_scalar. It is a head's width, except in the model with the most layers.
int implied_query_scalar(const Config& config, int largest_layers);
void write_window_period(GgufExport& file);

}  // namespace plancha::models
