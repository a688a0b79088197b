#pragma once

#include <variant>

#include "api/c/boundary.h"
#include "plancha/encoders.h"
#include "plancha/llm.h"
#include "plancha/speech.h"

struct plancha_model {
  std::variant<plancha::LLM, plancha::Embedder, plancha::Reranker, plancha::Classifier, plancha::Transcriber,
               plancha::Model>
      front;
};

namespace plancha::c {

template <class Front>
const Front& front(const plancha_model* model) {
  const Front* found = std::get_if<Front>(&required(model, "model")->front);
  if (!found) fail(ErrorKind::kInvalidArgument, "the model was loaded as another kind than this call needs");
  return *found;
}

/// The model under any front.
const Model& bare(const plancha_model* model);

}  // namespace plancha::c
