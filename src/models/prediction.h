#pragma once

#include "models/decoder.h"

// The layer with which a model guesses further tokens: "mtp" in a folder, and "nextn" in GGUF.
namespace plancha::models {

/// Decoder::write, and then Network::prediction, if the checkpoint has such a layer and it is wanted.
void write_with_prediction(Blueprint& blueprint, Decoder& decoder);

// GGUF counts it as a last layer. These go last in a family's `read` and `write`.
void read_prediction(GgufImport& file);
void write_prediction(GgufExport& file);

}  // namespace plancha::models
