#pragma once

#include <variant>

#include "server/endpoints.h"
#include "server/errors.h"

// Every API's request for text becomes a GenerationRequest, and its Writer words the pieces that come of it.
namespace plancha::server {

/// Texts to be filled in, up to one ending.
struct Gaps {
  std::vector<std::string> prefixes;
  std::string suffix;
};

struct GenerationRequest {
  /// Takes the model that the body names, and its `stream`.
  GenerationRequest(const Call& call, const Body& body);

  Lease served;
  const LLM& llm;
  bool streamed;
  std::string cache_salt;
  GenerateOptions options;  // max_new_tokens may be 0 if the prompt is tokens
  std::variant<Conversation, std::vector<Tokens>, Gaps> prompt;
  /// Of a conversation with one reply: after this many tokens of reasoning, the model must answer.
  std::optional<int> reasoning_budget;
};

/// A prompt counts once, however many choices it has.
struct Usage {
  int64_t prompt = 0, cached = 0, generated = 0;
  Clock::time_point start, first_token;
};

class Writer {
 public:
  virtual ~Writer() = default;

  virtual std::string_view stream_type() const { return "text/event-stream"; }
  /// Each piece of a stream, or else each choice whole.
  virtual void add(const Completion& piece, const Usage& usage) = 0;
  /// Writes a stream's last events, or else the whole body.
  virtual void finish(const Usage& usage) = 0;
  /// A stream has been silent for long, and its client should not give up.
  virtual void reassure() {}
  /// The status has gone out by the time a stream fails, so the error is its last event.
  virtual void fail(const ApiError& error) = 0;

  std::string output;  // not yet sent
};

/// Starts the work, and answers with its end or with its stream.
Response generate(const Call& call, GenerationRequest request, std::shared_ptr<Writer> writer);

}  // namespace plancha::server
