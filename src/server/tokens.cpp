// vLLM's /tokenize, /detokenize and /tokenizer_info.
#include "server/endpoints.h"
#include "server/errors.h"
#include "server/options.h"
#include "server/output.h"

namespace plancha::server {
namespace {

constexpr int kMaxTokenized = 1 << 20;

/// Of any kind. With no name, a language model comes first.
Lease tokenizing_model(const Call& call, std::optional<std::string> name) {
  if (name) return call.models.named(*name, call.request.check_wanted);
  const auto listed = call.models.available();
  const bool generates = listed.empty() || std::ranges::contains(listed, "generation", &ListedModel::purpose);
  return call.models.choose({}, generates ? "generation" : listed.front().purpose, call.request.check_wanted);
}

Tokenizer tokenizer_of(const Lease& served) {
  return std::visit([](const auto& handle) -> Tokenizer { return handle.tokenizer(); }, served->handle);
}

}  // namespace

Response tokenize(const Call& call) {
  const Body body(call.request);
  const Lease served = body["messages"] ? call.lease(body, "generation")
                                        : tokenizing_model(call, body["model"].optional_text());
  const Tokenizer tokenizer = tokenizer_of(served);
  Tokens tokens;
  if (body["messages"]) {
    const auto& llm = std::get<LLM>(served->handle);
    tokens = llm.encode(read_conversation(body, llm));
  } else {
    tokens =
        tokenizer
            .tokenize(body["prompt"].view(), {}, body["add_special_tokens"].flag(true), kMaxTokenized + 1)
            .tokens;
    if (tokens.size() > kMaxTokenized)
      body["prompt"].refuse(formatted("must have at most {} tokens", kMaxTokenized));
  }
  Json spellings;
  if (body["return_token_strs"].flag())
    for (const int32_t token : tokens) spellings.push_back(tokenizer.token_bytes(token));
  return {.body = dump({{"count", tokens.size()},
                        {"max_model_len", served->model().info().context},
                        {"tokens", tokens},
                        {"token_strs", std::move(spellings)}})};
}

Response detokenize(const Call& call) {
  const Body body(call.request);
  const Lease served = tokenizing_model(call, body["model"].optional_text());
  const Tokenizer tokenizer = tokenizer_of(served);
  const Tokens tokens = body["tokens"].tokens();
  const int size = std::max(tokenizer.size(), served->model().info().vocab_size);
  if (tokens.size() > kMaxTokenized ||
      std::ranges::any_of(tokens, [&](int32_t id) { return id < 0 || id >= size; }))
    body["tokens"].refuse(formatted("must be at most {} ids from 0 to {}", kMaxTokenized, size - 1));
  return {.body = dump({{"prompt", tokenizer.decode(tokens, body["skip_special_tokens"].flag())}})};
}

/// lm-evaluation-harness asks with no name and trusts the answer, so it must be beyond doubt.
Response tokenizer_info(const Call& call) {
  if (std::ranges::count(call.models.available(), "generation", &ListedModel::purpose) > 1)
    throw ApiError{400, "wrong_model",
                   "several language models are served, so the tokenizer could be any of theirs"};
  const Tokenizer tokenizer = tokenizer_of(tokenizing_model(call, {}));
  Json info = Json::object();
  for (const auto& [name, token] : tokenizer.special_tokens()) info[name] = token;
  if (const std::string source = tokenizer.chat_template(); !source.empty()) info["chat_template"] = source;
  return {.body = dump(info)};
}

}  // namespace plancha::server
