#pragma once

#include "models/decoder.h"

// Gated DeltaNet: the recurrent block that Qwen3.5 has in place of attention.
namespace plancha::models {

/// Gives that block to the layers that the config says.
void use_delta_net(Blueprint& blueprint, Decoder& decoder);

/// Adds its settings. The two below go in the family's `read`, after read_decoder_gguf, and in its `write`.
void add_delta_net(GgufForm& form);
void read_delta_net(GgufImport& file);
void write_delta_net(GgufExport& file);

}  // namespace plancha::models
