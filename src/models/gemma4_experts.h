#pragma once

#include "models/decoder.h"

// The experts of Gemma 4 26B-A4B. They run beside the MLP, and each of the two has its own norms.
namespace plancha::models {

void use_gemma4_experts(const Blueprint& blueprint, Decoder& decoder);
void read_gemma4_experts(GgufImport& file);
void write_gemma4_experts(GgufExport& file);

}  // namespace plancha::models
