#include "plancha/tokenizer.h"

#include "api/arrays.h"
#include "text/chat/template.h"
#include "text/stream_decoder.h"
#include "text/tokenizer.h"

namespace plancha {

Tokenizer::Tokenizer(const std::string& model, const ProgressCallback& progress)
    : pipeline_(std::make_shared<text::Tokenizer>(
          open_checkpoint(model, {.weights = false, .progress = file_progress(progress)}))) {}

Tokens Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  return tokenize(text, std::nullopt, add_special_tokens).tokens;
}

Tokenized Tokenizer::tokenize(std::string_view text, std::optional<std::string_view> second,
                              bool add_special_tokens, int max_length) const {
  const text::EncodeOptions options{add_special_tokens, max_length};
  auto [tokens, types] =
      second ? pipeline_->encode_pair(text, *second, options) : pipeline_->encode(text, options);
  return {std::move(tokens), std::move(types)};
}

std::string Tokenizer::decode(std::span<const int32_t> tokens, bool skip_special_tokens) const {
  return pipeline_->decode(tokens, skip_special_tokens);
}

std::string Tokenizer::apply_chat_template(const Conversation& conversation,
                                           bool add_generation_prompt) const {
  return text::ChatTemplate(pipeline_->chat_templates(), pipeline_->special_tokens())
      .render(conversation, add_generation_prompt);
}

std::string Tokenizer::token_bytes(int32_t token) const { return pipeline_->token_bytes(token); }

int Tokenizer::size() const { return pipeline_->size(); }

const std::map<std::string, std::string>& Tokenizer::special_tokens() const {
  return pipeline_->special_tokens();
}

std::string Tokenizer::chat_template() const {
  const auto& templates = pipeline_->chat_templates();
  return templates.contains("default") ? templates.at("default") : "";
}

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens)
    : pipeline_(tokenizer.pipeline_),
      decoder_(std::make_unique<text::StreamDecoder>(*pipeline_)),
      skip_special_tokens_(skip_special_tokens) {}

Detokenizer::~Detokenizer() = default;

std::string Detokenizer::push(int32_t token) {
  return skip_special_tokens_ && pipeline_->is_special(token) ? "" : decoder_->push(token);
}

std::string Detokenizer::finish() { return decoder_->finish(); }

}  // namespace plancha
