#include <openssl/evp.h>

#include <numeric>

#include "server/body.h"
#include "server/endpoints.h"
#include "server/output.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

ProgressCallback while_wanted(const Request& request) {
  return [&request](const Progress&) { request.check_wanted(); };
}

std::string base64(std::span<const float> values) {
  std::string text((values.size_bytes() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(values.data()), int(values.size_bytes()));
  return text;
}

Json usage(const Encoded& encoded) {
  return {{"prompt_tokens", encoded.tokens}, {"total_tokens", encoded.tokens}};
}

}  // namespace

Response embeddings(const Call& call) {
  const Body body(call.request);
  refuse_unsupported_in_encoding(body);
  const Lease served =
      call.models.choose(body["model"].optional_text(), "embedding", call.request.check_wanted);
  const auto& embedder = std::get<Embedder>(served->handle);
  const Inputs inputs(body["input"]);
  if (!std::ranges::all_of(inputs.tokens, [&](const Tokens& ids) { return embedder.recognizes(ids); })) {
    body["input"].refuse(
        "has token ids that this model's tokenizer would not give. Send text: for LangChain's "
        "OpenAIEmbeddings, set "
        "check_embedding_ctx_length=False");
  }
  if (!body["normalize"].flag(true)) body["normalize"].refuse("cannot be false: the model's files decide");
  const std::string format = body["encoding_format"].optional_text().value_or("float");
  if (format != "float" && format != "base64") body["encoding_format"].refuse("must be 'float' or 'base64'");
  const int dimensions = int(body["dimensions"].integer(1, embedder.dimensions()).value_or(0));
  const EncodeOptions options{.prompt_name = body["prompt_name"].optional_text().value_or(""),
                              .normalize = dimensions > 0 || body["normalize"].flag(),
                              .dimensions = dimensions,
                              .progress = while_wanted(call.request),
                              .truncate = body["truncate"].flag(true),
                              .cache_salt = cache_salt(body, call.key)};
  const Encoded encoded =
      inputs.texts.empty() ? embedder.encode(inputs.tokens, options) : embedder.encode(inputs.texts, options);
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
  constexpr size_t kMaxQuery = 32 << 10;  // it is read again with each document
  const Body body(call.request);
  refuse_unsupported_in_encoding(body);
  const Lease served =
      call.models.choose(body["model"].optional_text(), "reranking", call.request.check_wanted);
  const std::string query = body["query"].text();
  if (query.size() > kMaxQuery) body["query"].refuse(formatted("must be at most {} bytes long", kMaxQuery));
  std::vector<TextPair> pairs;
  for (const Field& document : body["documents"].list(kMaxInputs)) {
    pairs.push_back({query, document.is_text() ? document.text() : document["text"].text()});
  }
  if (pairs.empty()) body["documents"].refuse("must not be empty");
  const size_t wanted = std::min<size_t>(body["top_n"].integer(1).value_or(kMaxInputs), pairs.size());
  const bool with_documents = body["return_documents"].flag(body["return_text"].flag());

  const Encoded encoded = std::get<Reranker>(served->handle)
                              .predict(pairs, while_wanted(call.request),
                                       {body["truncate"].flag(true), cache_salt(body, call.key)});
  const auto score = [&](size_t index) { return encoded.values.values[index]; };
  std::vector<size_t> order(pairs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), score);
  Json results = Json::array();
  for (const size_t index : std::span(order).first(wanted)) {
    Json& result = results.emplace_back(Json{{"index", index}, {"relevance_score", score(index)}});
    if (with_documents) result["document"]["text"] = pairs[index].second;
  }
  return {.body = dump({{"id", new_id("rerank")},
                        {"model", served->name},
                        {"results", std::move(results)},
                        {"usage", usage(encoded)}})};
}

}  // namespace plancha::server
