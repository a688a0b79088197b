#pragma once

#include "server/body.h"
#include "server/metrics.h"
#include "server/models.h"

// Each throws for a request that it refuses. A response's stream may throw too.
namespace plancha::server {

class ResponseStore;

struct Call {
  const Request& request;
  const Models& models;
  Statistics& statistics;
  ResponseStore& responses;
  size_t key;  // which of the API keys was given

  /// Of the model that the body names.
  Lease lease(const Body& body, std::string_view purpose) const {
    return models.choose(body["model"].optional_text(), purpose, request.check_wanted);
  }
};

using Endpoint = Response(const Call& call);

constexpr std::string_view kStoredResponseRoute = "/v1/responses/";

Endpoint chat_completions, completions, embeddings, rerank, cohere_rerank;
Endpoint create_response, response_token_count, retrieve_response, delete_response;
Endpoint anthropic_messages, anthropic_token_count;
Endpoint ollama_chat, ollama_generate, ollama_embed, ollama_embeddings;
Endpoint ollama_tags, ollama_ps, ollama_show, ollama_version;
Endpoint tei_embed, tei_similarity, tei_rerank, tei_predict, tei_root, tei_info;
Endpoint audio_transcriptions, audio_translations;
Endpoint tokenize, detokenize, tokenizer_info;

}  // namespace plancha::server
