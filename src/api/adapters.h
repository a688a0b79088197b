#pragma once

#include "models/network.h"

namespace plancha {

/// Adds the one that the checkpoint is, if any, and those of LoadOptions::lora.
void load_adapters(models::Network& network, const Checkpoint& checkpoint, const LoadOptions& options);

}  // namespace plancha
