#pragma once

#include "engine/engine.h"

// Makes jobs of callers' input, checking all that the engine takes on trust.
namespace plancha::engine {

/// `what` names the tokens in an error.
void check_ids(std::span<const int32_t> ids, int limit, std::string_view what);

/// A job that runs an input through the model's last stack, or its encoder if the input has no decoder
/// tokens. The caller fills in what to read.
Job reading_job(const Engine& engine, const Input& input);

/// The token whose state stands for a whole text: an encoder's first, or a decoder's last before padding.
Output classified_token(const models::Network& network, const Job& job);

/// A job for each prompt, that generates by `rules`. `defaults` is generation_config.json.
std::vector<Job> prompt_jobs(const Engine& engine, std::vector<Tokens> prompts, Rules rules,
                             const Config& defaults);

/// Makes an encoder-decoder's job go on from these tokens, in place of its start token.
void start_decoder(Job& job, const Engine& engine, const Tokens& tokens);

/// The prompt's job, carried on after these tokens.
Job continued(const Job& prompt, std::span<const int32_t> generated = {});

/// A job that reads the logits after these tokens instead.
Job logits_job(const Engine& engine, const Job& prompt, std::span<const int32_t> generated);

TokenScores token_scores(const Choice& choice);

/// Of what the caller gave, which in an encoder-decoder went to the encoder.
int prompt_tokens(const Job& job);

/// Waits for reading jobs. Values that are not finite are an error.
std::vector<std::vector<Matrix>> read_values(const Ticket& ticket, const std::function<void()>& tick);

}  // namespace plancha::engine
