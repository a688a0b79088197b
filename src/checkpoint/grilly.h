#pragma once

#include "checkpoint/config.h"

// grilly_config.json, which describes a folder exported for optimum.grilly.
namespace plancha {

/// From a Hugging Face config: model_type, architecture, backend, optimum_grilly_version, layer_map and
/// extra.
Config to_grilly(const Config& config);

/// Back to Hugging Face's keys. Where `extra` and `architecture` both speak, `extra` is right. Keys that
/// neither has come from `stub`.
Config from_grilly(const Config& grilly, const Config& stub = {});

/// Whether a config.json leaves out the model's main sizes, which a grilly_config.json beside it then gives.
bool is_stub(const Config& config);

/// The list of layers that a grilly config's model_type and architecture imply.
Config grilly_layer_map(const Config& grilly);

}  // namespace plancha
