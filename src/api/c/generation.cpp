#include <utility>

#include "api/c/model.h"
#include "api/c/options.h"
#include "api/c/results.h"

using namespace plancha;
using namespace plancha::c;

struct plancha_stream {
  LLM llm;  // kept loaded
  Stream pieces;
};

namespace {

constexpr std::chrono::milliseconds kProgressInterval(100);

/// Adds the rows' tokens, which are of one length, to an event about their scores.
void tell_scores(const Listener& listener, plancha_event event, std::span<const Tokens> rows,
                 const Matrix& scores) {
  Tokens joined;
  for (const Tokens& row : rows) joined.insert(joined.end(), row.begin(), row.end());
  event.rows = rows.size();
  event.length = rows.front().size();
  event.vocabulary = scores.columns;
  event.tokens = joined.data();
  event.scores = const_cast<float*>(scores.values.data());
  listener.tell(event);
}

Hooks make_hooks(int events, Listener listener) {
  Hooks hooks{.progress = listener.progress()};
  if (events & PLANCHA_EVENT_LOGITS) {
    hooks.logits_processor = [=](std::span<const Tokens> rows, Matrix& scores) {
      tell_scores(listener, {.kind = PLANCHA_EVENT_LOGITS}, rows, scores);
    };
  }
  if (events & PLANCHA_EVENT_STOPPING) {
    hooks.stopping_criteria = [=](std::span<const Tokens> rows, const Matrix& scores) {
      std::vector<uint8_t> stop(rows.size());
      tell_scores(listener, {.kind = PLANCHA_EVENT_STOPPING, .stop = stop.data()}, rows, scores);
      return std::vector<bool>(stop.begin(), stop.end());
    };
  }
  if (events & PLANCHA_EVENT_STEP) {
    hooks.streamer = [=](const Tokens& step) {
      listener.tell({.kind = PLANCHA_EVENT_STEP, .rows = step.size(), .length = 1, .tokens = step.data()});
    };
  }
  return hooks;
}

std::vector<Completion> collect(Stream& stream, const Listener& listener) {
  std::vector<Completion> completions;
  while (!stream.done()) {
    const std::optional<Completion> piece = stream.next(kProgressInterval);
    if (!piece || piece->content.empty()) {
      listener.tell({.kind = PLANCHA_EVENT_PROGRESS, .text = "generating"});
    } else {
      listener.tell(
          {.kind = PLANCHA_EVENT_TEXT, .text = piece->content.c_str(), .index = size_t(piece->index)});
    }
    if (!piece) continue;
    completions.resize(std::max<size_t>(completions.size(), piece->index + 1));
    completions[piece->index].append(*piece);
  }
  return completions;
}

}  // namespace

plancha_status plancha_generate(const plancha_model* model, const char* const* texts, const size_t* sizes,
                                size_t count, const char* options, plancha_stream** stream) {
  return hand_out(stream, [&] {
    const LLM& llm = front<LLM>(model);
    return plancha_stream{llm, llm.stream(read_texts(texts, sizes, count), read_generate_options(options))};
  });
}

plancha_status plancha_chat(const plancha_model* model, const char* messages, const char* options,
                            plancha_stream** stream) {
  return plancha_chat_with(model, messages, nullptr, 0, options, stream);
}

plancha_status plancha_chat_with(const plancha_model* model, const char* messages,
                                 const plancha_image* images, size_t count, const char* options,
                                 plancha_stream** stream) {
  return hand_out(stream, [&] {
    const LLM& llm = front<LLM>(model);
    GenerateOptions generate;
    Conversation conversation = read_conversation(messages, options, &generate);
    conversation.images = read_images(images, count);
    return plancha_stream{llm, llm.stream(conversation, generate)};
  });
}

plancha_status plancha_stream_collect(plancha_stream* stream, plancha_callback callback, void* user,
                                      plancha_result** result) {
  const plancha_status status = hand_out(
      result, [&] { return to_result(collect(required(stream, "stream")->pieces, {callback, user})); });
  if (status == PLANCHA_CANCELLED) stream->pieces.cancel();
  return status;
}

plancha_status plancha_stream_next(plancha_stream* stream, int milliseconds, plancha_result** result) {
  const plancha_status status = hand_out(result, [&] {
    auto piece = required(stream, "stream")->pieces.next(std::chrono::milliseconds(milliseconds));
    return piece ? to_result(std::vector{*std::move(piece)}) : plancha_result{};
  });
  if (status == PLANCHA_OK && (*result)->texts.empty()) delete std::exchange(*result, nullptr);
  return status;
}

int plancha_stream_done(const plancha_stream* stream) { return !stream || stream->pieces.done(); }

void plancha_stream_free(plancha_stream* stream) { delete stream; }

plancha_status plancha_generate_tokens(const plancha_model* model, const int32_t* tokens,
                                       const size_t* lengths, size_t count, const char* options, int events,
                                       plancha_callback callback, void* user, plancha_result** result) {
  return hand_out(result, [&] {
    return to_result(bare(model).generate(read_sequences(tokens, lengths, count),
                                          read_generate_options(options),
                                          make_hooks(events, {callback, user})));
  });
}

plancha_status plancha_generate_from(const plancha_model* model, const char* inputs,
                                     const plancha_array* arrays, size_t count, const char* options,
                                     const plancha_tokenizer* tokenizer, int events,
                                     plancha_callback callback, void* user, plancha_result** result) {
  return hand_out(result, [&] {
    GenerateExtras extras;
    if (tokenizer) extras.tokenizer = *tokenizer;
    const GenerateOptions settings = read_generate_options(options, &extras);
    return to_result(bare(model).generate_from(read_inputs(inputs, read_arrays(arrays, count)), settings,
                                               make_hooks(events, {callback, user}), extras));
  });
}
