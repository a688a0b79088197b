#include "server/choices.h"

#include <ctime>

namespace plancha::server {

ChoiceWriter::ChoiceWriter(const Body& body, const GenerationRequest& request, std::string_view id_prefix,
                           std::string_view object)
    : tokenizer_(request.llm.tokenizer()),
      streamed_(request.streamed),
      logprobs_(request.options.logprobs),
      streams_usage_(body["stream_options"]["include_usage"].flag()),
      head_(dump({{"id", new_id(id_prefix)},
                  {"object", object},
                  {"created", std::time(nullptr)},
                  {"model", request.served->name}})) {}

void ChoiceWriter::add(const Completion& piece, const Usage& /*usage*/) {
  if (piece.empty() && piece.logprobs.empty() && !piece.finish_reason) return;
  Json& choice = choices_.emplace_back(Json::object());
  choice["index"] = piece.index;
  describe(piece, !begun_[piece.index], choice);
  begun_[piece.index] = true;
  choice["finish_reason"] = piece.finish_reason ? Json(finish_reason_name(*piece.finish_reason)) : Json();
  if (!streamed_) return;
  output += event(envelope(choices_, nullptr));
  choices_.clear();
}

void ChoiceWriter::finish(const Usage& usage) {
  const std::string last = envelope(choices_, {{"prompt_tokens", usage.prompt},
                                               {"completion_tokens", usage.generated},
                                               {"total_tokens", usage.prompt + usage.generated},
                                               {"prompt_tokens_details", {{"cached_tokens", usage.cached}}}});
  output += !streamed_ ? last : (streams_usage_ ? event(last) : "") + event("[DONE]");
}

std::string ChoiceWriter::envelope(const Json& choices, const Json& usage) const {
  return with_member(with_member(head_, "choices", dump(choices)), "usage",
                     !streamed_ || streams_usage_ ? dump(usage) : "");
}

}  // namespace plancha::server
