#pragma once

#include "server/endpoints.h"
#include "server/output.h"

// What the APIs for embedders and rerankers have in common.
namespace plancha::server {

/// A model that reads images also takes them among the texts: as data URLs, alone or under "image" or
/// "image_url".
struct EmbeddingInputs : Inputs {
  EmbeddingInputs(const Field& field, const Lease& served);

  std::vector<Image> images;
  std::vector<bool> are_images;  // of each input, for such a model
};

/// With the body's `dimensions`, `prompt_name` and `truncate`. Vectors that are cut are normalised again.
Encoded embed(const Call& call, const Field& fields, const Lease& served, const EmbeddingInputs& inputs,
              bool normalize);
/// A list of lists.
Json vector_list(const Matrix& vectors);

struct Ranking {
  enum Scale { kAsModel, kLogit, kSigmoid };

  /// Scores the body's `query` with each of `listed`, by the reranker that the body names.
  Ranking(const Call& call, const Body& body, const Field& listed, Scale scale);

  Lease served;
  std::vector<TextPair> pairs;
  Encoded scores;
  std::vector<size_t> best;  // first, and no more than `top_n`
};

}  // namespace plancha::server
