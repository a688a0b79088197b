// The routes of Hugging Face's text-embeddings-inference.
#include <numeric>

#include "server/encoding.h"
#include "server/errors.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

Response answer_embed(const Call& call, const Body& body) {
  if (body["encoding_format"].optional_text().value_or("float") != "float")
    body["encoding_format"].refuse("must be 'float'");
  const Lease served = call.lease(body, "embedding");
  return {.body = dump(vector_list(embed(call, body.root(), served, {body["inputs"], served}, true).values))};
}

Response answer_similarity(const Call& call, const Body& body) {
  const Lease served = call.lease(body, "embedding");
  EmbeddingInputs inputs(body["inputs"]["sentences"], served);
  if (inputs.texts.empty() || !inputs.images.empty()) body["inputs"]["sentences"].refuse("must be texts");
  inputs.texts.push_back(body["inputs"]["source_sentence"].text());
  const Matrix vectors = embed(call, body["parameters"], served, inputs, true).values;
  const auto others = std::span(vectors.values).first((vectors.rows - 1) * vectors.columns);
  return {.body = dump(similarity(vectors.row(vectors.rows - 1), others, vectors.columns).values)};
}

Response answer_rerank(const Call& call, const Body& body) {
  refuse_unsupported(body.root(), Fields::kEncoding, "raw_scores");
  const Ranking ranking(call, body, body["texts"],
                        body["raw_scores"].flag() ? Ranking::kLogit : Ranking::kSigmoid);
  Json ranks = Json::array();
  for (const size_t index : ranking.best) {
    Json& rank = ranks.emplace_back(Json{{"index", index}, {"score", ranking.scores.values.values[index]}});
    if (body["return_text"].flag()) rank["text"] = ranking.pairs[index].second;
  }
  return {.body = dump(ranks)};
}

/// An input is a text or a list of one or two, and a batch is a list of such lists. With `parameters` the
/// request is huggingface_hub's, which takes every answer for a batch's.
Response answer_predict(const Call& call, const Body& body) {
  refuse_unsupported(body.root(), Fields::kEncoding, "raw_scores");
  const Lease served = call.lease(body, "classification");
  const Field inputs = body["inputs"], parameters = body["parameters"],
              function = parameters["function_to_apply"];
  if (function && function.view() != "none")
    function.refuse("must be 'none' or left out: the model's files decide");
  std::vector<std::string> texts;
  ClassifyOptions options{.truncate = body["truncate"].flag(true),
                          .activation = !body["raw_scores"].flag() && !function,
                          .cache_salt = cache_salt(body.root(), call.key)};
  const bool batch = inputs.first().is_list();
  for (const Field& input : batch ? inputs.list(kMaxInputs) : std::vector{inputs}) {
    const std::vector<Field> parts = input.is_list() ? input.list(2) : std::vector{input};
    if (parts.empty()) input.refuse("must not be empty");
    texts.push_back(parts[0].text());
    options.second_texts.push_back(parts.size() > 1 ? std::optional(parts[1].text()) : std::nullopt);
  }
  const std::vector<std::string>& labels = served->model().info().labels;
  const size_t wanted = std::min<size_t>(parameters["top_k"].integer(1).value_or(INT32_MAX), labels.size());
  const Matrix scores =
      std::get<Classifier>(served->handle).classify(texts, while_wanted(call.request), options).values;

  Json answers = Json::array();
  for (int64_t row = 0; row < scores.rows; ++row) {
    std::vector<size_t> order(labels.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t label) { return scores.row(row)[label]; });
    Json& answer = answers.emplace_back(Json::array());
    for (const size_t label : std::span(order).first(wanted))
      answer.push_back({{"score", scores.row(row)[label]}, {"label", labels[label]}});
  }
  return {.body = dump(batch || parameters ? answers : answers[0])};
}

Json model_type(const ServedModel& served) {
  if (const auto* embedder = std::get_if<Embedder>(&served.handle))
    return {{"embedding", {{"pooling", embedder->settings().pooling}}}};
  Json names = Json::object(), ids = Json::object();
  for (const std::string& label : served.model().info().labels) {
    ids[label] = names.size();
    names.emplace(std::to_string(names.size()), label);
  }
  return {{served.purpose() == "reranking" ? "reranker" : "classifier",
           {{"id2label", names}, {"label2id", ids}}}};
}

}  // namespace

Response tei_embed(const Call& call) { return answer_embed(call, Body(call.request)); }
Response tei_similarity(const Call& call) { return answer_similarity(call, Body(call.request)); }
Response tei_rerank(const Call& call) { return answer_rerank(call, Body(call.request)); }
Response tei_predict(const Call& call) { return answer_predict(call, Body(call.request)); }

/// There one model is served, and the root does its task. Here the body's shape says which.
Response tei_root(const Call& call) {
  const Body body(call.request);
  const Field inputs = body["inputs"];
  if (body["query"]) return answer_rerank(call, body);
  if (inputs && !inputs.is_text() && !inputs.is_list()) return answer_similarity(call, body);
  const auto served = call.models.available();
  const auto has = [&](std::string_view purpose) {
    return std::ranges::contains(served, purpose, &ListedModel::purpose);
  };
  const bool classifies =
      has("classification") && (body["parameters"] || body["raw_scores"] || !has("embedding"));
  return classifies ? answer_predict(call, body) : answer_embed(call, body);
}

Response tei_info(const Call& call) {
  const auto listed = call.models.available();
  const auto first = std::ranges::find_if(listed, [](const ListedModel& it) {
    return it.purpose != "generation" && it.purpose != "transcription";
  });
  if (first == listed.end())
    throw ApiError{404, "model_not_found", "no embedder, reranker or classifier is served here"};
  const Lease served = call.models.named(first->name, call.request.check_wanted);
  const ModelInfo& info = served->model().info();
  const auto longest = [&](const auto& handle) {
    if constexpr (requires { handle.settings(); }) return handle.settings().max_length;
    return info.context;
  };
  return {.body = dump({{"model_id", served->name},
                        {"served_model_name", served->name},
                        {"model_sha", nullptr},
                        {"model_dtype", info.formats.front().first},
                        {"model_type", model_type(*served)},
                        {"max_input_length", std::visit(longest, served->handle)},
                        {"max_client_batch_size", kMaxInputs},
                        {"auto_truncate", true},
                        {"version", version()}})};
}

}  // namespace plancha::server
