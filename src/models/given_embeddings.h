#pragma once

#include "models/network.h"

// transformers' inputs_embeds: rows that the caller gives in place of tokens' embeddings.
namespace plancha::models {

/// Adds a copy of a stack's plan that takes such rows.
Stack::Given add_plan_for_rows(Network& network, const Stack& stack);

/// Gives each stack that can take such rows a second plan for the steps that have some, so that no other step
/// pays for them.
void add_given_embeddings(Network& network);

/// What transformers' get_input_embeddings() makes of valid tokens or, if `stored`, their rows of its weight.
Matrix look_up_embeddings(const Network& network, std::span<const int32_t> tokens, bool stored);

}  // namespace plancha::models
