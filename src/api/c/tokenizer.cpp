#include "api/c/boundary.h"
#include "api/c/options.h"

using namespace plancha;
using namespace plancha::c;

struct plancha_decoder {
  Detokenizer pieces;
};

plancha_status plancha_tokenizer_load(const char* name, plancha_callback callback, void* user,
                                      plancha_tokenizer** tokenizer) {
  return hand_out(tokenizer,
                  [&] { return Tokenizer(required(name, "name"), Listener{callback, user}.progress()); });
}

int plancha_tokenizer_size(const plancha_tokenizer* tokenizer) { return tokenizer ? tokenizer->size() : 0; }

plancha_status plancha_tokenize(const plancha_tokenizer* tokenizer, const char* const* texts,
                                const size_t* sizes, size_t count, int add_special_tokens, int max_length,
                                plancha_result** result) {
  return hand_out(result, [&] {
    if (count != 1 && count != 2)
      fail(ErrorKind::kInvalidArgument, "{} texts are neither one nor a pair", count);
    const std::vector<std::string> parts = read_texts(texts, sizes, count);
    std::optional<std::string_view> second;
    if (count == 2) second = parts[1];
    const auto [tokens, types] =
        required(tokenizer, "tokenizer")->tokenize(parts[0], second, add_special_tokens, max_length);
    return plancha_result{.tokens = {tokens, types}};
  });
}

plancha_status plancha_detokenize(const plancha_tokenizer* tokenizer, const int32_t* tokens, size_t count,
                                  int skip_special_tokens, plancha_result** result) {
  return hand_out(result, [&] {
    return plancha_result{
        .texts = {
            required(tokenizer, "tokenizer")->decode(list(tokens, count, "tokens"), skip_special_tokens)}};
  });
}

plancha_status plancha_apply_chat_template(const plancha_tokenizer* tokenizer, const char* messages,
                                           const char* options, int add_generation_prompt,
                                           plancha_result** result) {
  return hand_out(result, [&] {
    const Conversation conversation = read_conversation(messages, options, nullptr);
    return plancha_result{
        .texts = {
            required(tokenizer, "tokenizer")->apply_chat_template(conversation, add_generation_prompt)}};
  });
}

void plancha_tokenizer_free(plancha_tokenizer* tokenizer) { delete tokenizer; }

plancha_status plancha_decoder_new(const plancha_tokenizer* tokenizer, int skip_special_tokens,
                                   plancha_decoder** decoder) {
  return hand_out(decoder, [&] {
    return plancha_decoder{Detokenizer(*required(tokenizer, "tokenizer"), skip_special_tokens)};
  });
}

plancha_status plancha_decoder_push(plancha_decoder* decoder, int32_t token, plancha_result** result) {
  return hand_out(
      result, [&] { return plancha_result{.texts = {required(decoder, "decoder")->pieces.push(token)}}; });
}

plancha_status plancha_decoder_finish(plancha_decoder* decoder, plancha_result** result) {
  return hand_out(result,
                  [&] { return plancha_result{.texts = {required(decoder, "decoder")->pieces.finish()}}; });
}

void plancha_decoder_free(plancha_decoder* decoder) { delete decoder; }
