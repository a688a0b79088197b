#pragma once

#include "options/fields.h"
#include "server/http.h"

namespace plancha::server {

constexpr size_t kMaxJsonDepth = 64;
constexpr size_t kMaxInputs = 2048;  // prompts, texts or documents of one request

struct Body : JsonText {
  explicit Body(const Request& request) : JsonText(request.read_body(), "the body", kMaxJsonDepth) {}
};

/// Of a list that may be left out.
inline std::vector<Field> elements(const Field& list, size_t most) {
  return list ? list.list(most) : std::vector<Field>();
}

/// Ends a model's work when its request is no longer wanted.
inline ProgressCallback while_wanted(const Request& request) {
  return [&request](const Progress&) { request.check_wanted(); };
}

/// Each API key has its own prefixes, which a request's `cache_salt` divides further.
std::string cache_salt(const Field& body, size_t key);

/// A prompt or an embedding's input: a text, a list of token ids, or a list of either. One member is filled.
struct Inputs {
  Inputs() = default;
  explicit Inputs(const Field& field);
  size_t size() const { return texts.size() + tokens.size(); }

  std::vector<std::string> texts;
  std::vector<Tokens> tokens;
};

}  // namespace plancha::server
