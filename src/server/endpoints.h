#pragma once

#include "server/http.h"
#include "server/metrics.h"
#include "server/models.h"

// Each throws for a request that it refuses. A response's stream may throw too.
namespace plancha::server {

struct Call {
  const Request& request;
  const Models& models;
  Statistics& statistics;
  size_t key;  // which of the API keys was given
};

Response chat_completions(const Call& call);
Response completions(const Call& call);
Response embeddings(const Call& call);
Response rerank(const Call& call);

}  // namespace plancha::server
