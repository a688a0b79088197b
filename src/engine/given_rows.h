#pragma once

#include "engine/step.h"
#include "plancha/model.h"

// Embeddings that a caller gives. In a job, tokens only hold their places.
namespace plancha::engine {

/// The input with a valid token for each row that it gives.
Input with_placeholders(const models::Network& network, Input input);

/// Checks an input's embeddings, if it has any, and hands them to its job. Since the cache goes by tokens,
/// they also become part of the job's salt.
void give_rows(Job& job, const models::Network& network, const Input& input);

/// Moves a step that has been laid out to the plan for given rows, if it holds any.
void lay_out_given_rows(Batch& batch, const Step& step, const models::Network& network);

/// For a step whose jobs have Job::write_source.
void lay_out_source_rows(Batch& batch, const Step& step, const Plan& plan);

}  // namespace plancha::engine
