#pragma once

#include "server/generation.h"
#include "server/output.h"

namespace plancha::server {

/// The envelope of OpenAI's chat and plain completions: a list of choices, and the usage.
class ChoiceWriter : public Writer {
 public:
  ChoiceWriter(const Body& body, const GenerationRequest& request, std::string_view id_prefix,
               std::string_view object);

  void add(const Completion& piece, const Usage& usage) final;
  void finish(const Usage& usage) final;
  void fail(const ApiError& error) final { output += event(error_response(error).body); }

 protected:
  /// Adds its text and `logprobs` to a choice.
  virtual void describe(const Completion& piece, bool first, Json& choice) = 0;

  const Tokenizer tokenizer_;
  const bool streamed_, logprobs_;

 private:
  std::string envelope(const Json& choices, const Json& usage) const;

  const bool streams_usage_;
  const std::string head_;
  std::vector<bool> begun_ = std::vector<bool>(kMaxInputs);
  Json choices_ = Json::array();
};

}  // namespace plancha::server
