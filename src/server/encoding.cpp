#include "server/encoding.h"

#include <openssl/evp.h>

#include <cmath>
#include <numeric>

#include "server/content.h"
#include "server/errors.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

std::string base64(std::span<const float> values) {
  std::string text((values.size_bytes() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(values.data()), int(values.size_bytes()));
  return text;
}

Json usage(const Encoded& encoded) {
  return {{"prompt_tokens", encoded.tokens}, {"total_tokens", encoded.tokens}};
}

/// In the shape of both of Cohere's versions.
Json ranked_results(const Ranking& ranking, const Body& body) {
  const bool with_documents = body["return_documents"].flag(body["return_text"].flag());
  Json results = Json::array();
  for (const size_t index : ranking.best) {
    Json& result = results.emplace_back(
        Json{{"index", index}, {"relevance_score", ranking.scores.values.values[index]}});
    if (with_documents) result["document"]["text"] = ranking.pairs[index].second;
  }
  return results;
}

}  // namespace

EmbeddingInputs::EmbeddingInputs(const Field& field, const Lease& served) {
  const Field first = field.first();
  // Objects go on to an embedder of texts too, which says that it takes no images.
  if (first.is_number() || first.is_list() ||
      (!served->model().info().images && (!first || first.is_text()))) {
    static_cast<Inputs&>(*this) = Inputs(field);
    return;
  }
  for (const Field& input : field.is_list() ? field.list(kMaxInputs) : std::vector{field}) {
    const auto part = [&](const char* key) { return input.is_text() ? input : input[key]; };
    const Field url =
        part("image_url") && !part("image_url").is_text() ? part("image_url")["url"] : part("image_url");
    const bool is_image = input.is_text() ? input.view().starts_with("data:image/") : url || input["image"];
    are_images.push_back(is_image);
    if (is_image) {
      images.push_back(data_url_image(url ? url : input["image"]));
    } else {
      texts.push_back(part("text").text());
    }
  }
  if (are_images.empty()) field.refuse("must not be empty");
}

Encoded embed(const Call& call, const Field& fields, const Lease& served, const EmbeddingInputs& inputs,
              bool normalize) {
  refuse_unsupported(fields, Fields::kEncoding);
  const auto& embedder = std::get<Embedder>(served->handle);
  if (fields["modality"].optional_text() == "image" && inputs.size() > 0)
    fields["modality"].refuse("is 'image', so each input must be a data URL, for a model that reads images");
  if (!std::ranges::all_of(inputs.tokens, [&](const Tokens& ids) { return embedder.recognizes(ids); })) {
    throw ApiError{
        400, "invalid_value",
        "the input has token ids that this model's tokenizer would not give. Send text: for LangChain's "
        "OpenAIEmbeddings, set check_embedding_ctx_length=False",
        "input"};
  }
  if (!fields["normalize"].flag(true) && embedder.settings().normalizes)
    fields["normalize"].refuse("cannot be false: this model's files say to normalise");
  const int dimensions = int(fields["dimensions"].integer(1, embedder.dimensions()).value_or(0));
  const EncodeOptions options{.prompt_name = fields["prompt_name"].optional_text().value_or(""),
                              .normalize = fields["normalize"].flag(normalize || dimensions > 0),
                              .dimensions = dimensions,
                              .progress = while_wanted(call.request),
                              .truncate = fields["truncate"].flag(true),
                              .cache_salt = cache_salt(fields, call.key)};
  const Encoded of_texts = !inputs.texts.empty()    ? embedder.encode(inputs.texts, options)
                           : !inputs.tokens.empty() ? embedder.encode(inputs.tokens, options)
                                                    : Encoded();
  if (inputs.images.empty()) return of_texts;
  const Encoded of_images = embedder.encode(inputs.images, options);
  Encoded all{{std::ssize(inputs.are_images), of_images.values.columns}, of_texts.tokens + of_images.tokens};
  for (int64_t texts = 0, images = 0; const bool is_image : inputs.are_images)
    std::ranges::copy(is_image ? of_images.values.row(images++) : of_texts.values.row(texts++),
                      std::back_inserter(all.values.values));
  return all;
}

Json vector_list(const Matrix& vectors) {
  Json list = Json::array();
  for (int64_t i = 0; i < vectors.rows; ++i)
    list.push_back(std::vector(vectors.row(i).begin(), vectors.row(i).end()));
  return list;
}

Ranking::Ranking(const Call& call, const Body& body, const Field& listed, Scale scale)
    : served(call.lease(body, "reranking")) {
  constexpr size_t kMaxQuery = 32 << 10;  // it is read again with each document
  const auto& reranker = std::get<Reranker>(served->handle);
  const int length = reranker.settings().max_length;
  if (body["max_tokens_per_doc"].integer(1).value_or(length) < length)
    body["max_tokens_per_doc"].refuse(
        formatted("is not supported below the model's own limit of {}", length));
  const std::string query = body["query"].text();
  if (query.size() > kMaxQuery) body["query"].refuse(formatted("must be at most {} bytes long", kMaxQuery));
  for (const Field& document : listed.list(kMaxInputs))
    pairs.push_back({query, document.is_text() ? document.text() : document["text"].text()});
  if (pairs.empty()) listed.refuse("must not be empty");
  const size_t wanted = std::min<size_t>(body["top_n"].integer(1).value_or(kMaxInputs), pairs.size());

  scores = reranker.predict(pairs, while_wanted(call.request),
                            {.truncate = body["truncate"].flag(true),
                             .cache_salt = cache_salt(body.root(), call.key),
                             .activation = scale == kAsModel});
  best.resize(pairs.size());
  std::iota(best.begin(), best.end(), 0);
  std::ranges::stable_sort(best, std::greater(), [&](size_t index) { return scores.values.values[index]; });
  best.resize(wanted);
  if (scale != kSigmoid) return;
  for (float& score : scores.values.values) score = 1 / (1 + std::exp(-score));
}

Response embeddings(const Call& call) {
  const Body body(call.request);
  const Lease served = call.lease(body, "embedding");
  const std::string format = body["encoding_format"].optional_text().value_or("float");
  if (format != "float" && format != "base64") body["encoding_format"].refuse("must be 'float' or 'base64'");
  const Encoded encoded = embed(call, body.root(), served, {body["input"], served}, false);
  Json data = Json::array();
  for (int64_t i = 0; i < encoded.values.rows; ++i) {
    const std::span<const float> row = encoded.values.row(i);
    Json& entry = data.emplace_back(Json{{"object", "embedding"}, {"index", i}});
    entry["embedding"] = format == "base64" ? Json(base64(row)) : Json(std::vector(row.begin(), row.end()));
  }
  return {.body = dump({{"object", "list"},
                        {"data", std::move(data)},
                        {"model", served->name},
                        {"usage", usage(encoded)}})};
}

Response rerank(const Call& call) {
  const Body body(call.request);
  refuse_unsupported(body.root(), Fields::kEncoding, "max_tokens_per_doc");
  const Ranking ranking(call, body, body["documents"], Ranking::kAsModel);
  return {.body = dump({{"id", new_id("rerank-")},
                        {"model", ranking.served->name},
                        {"results", ranked_results(ranking, body)},
                        {"usage", usage(ranking.scores)}})};
}

Response cohere_rerank(const Call& call) {
  const Body body(call.request);
  refuse_unsupported(body.root(), Fields::kEncoding, "max_tokens_per_doc");
  const Ranking ranking(call, body, body["documents"], Ranking::kSigmoid);
  const Json meta{{"api_version", {{"version", "2"}}}, {"tokens", {{"input_tokens", ranking.scores.tokens}}}};
  return {.body =
              dump({{"id", new_id("rerank-")}, {"results", ranked_results(ranking, body)}, {"meta", meta}})};
}

}  // namespace plancha::server
