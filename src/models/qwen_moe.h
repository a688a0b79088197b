#pragma once

#include "models/decoder.h"

// The experts of every Qwen that has them.
namespace plancha::models {

/// Gives them to the layers that the config says. All but Qwen3-MoE have a shared expert too.
void use_qwen_experts(Blueprint& blueprint, Decoder& decoder);

/// Adds them to the form of a dense Qwen. GGUF has no norm_topk_prob: each architecture has it one way.
GgufForm with_qwen_experts(GgufForm form, bool normalises);

}  // namespace plancha::models
