#pragma once

#include "plancha/llm.h"
#include "server/output.h"

namespace plancha::server {

/// JSON has no infinity, so the logarithm of 0 gets OpenAI's stand-in.
inline float logprob(const TokenScore& score) { return std::max(score.log_probability, -9999.F); }

/// The list that chat, Responses and Ollama share.
inline Json logprob_list(std::span<const TokenScores> tokens, const Tokenizer& tokenizer) {
  const auto describe = [&](const TokenScore& score) -> Json {
    const std::string token = tokenizer.token_bytes(score.token);
    return {{"token", token},
            {"logprob", logprob(score)},
            {"bytes", std::vector<uint8_t>(token.begin(), token.end())}};
  };
  Json list = Json::array();
  for (const TokenScores& scores : tokens) {
    Json& likeliest = list.emplace_back(describe(scores.chosen))["top_logprobs"] = Json::array();
    for (const TokenScore& score : scores.alternatives) likeliest.push_back(describe(score));
  }
  return list;
}

}  // namespace plancha::server
