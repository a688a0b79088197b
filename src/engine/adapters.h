#pragma once

#include "engine/step.h"

namespace plancha::engine {

/// For Job::adapter, from GenerateOptions::lora.
int find_adapter(const models::Network& network, const std::optional<std::string>& name);

/// Moves a step that has been laid out to its plan's twin, if any of its sequences uses an adapter.
void lay_out_adapters(Batch& batch, const Step& step, const models::Network& network);

}  // namespace plancha::engine
