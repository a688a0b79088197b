#include "api/c/model.h"

#include "api/c/options.h"
#include "api/c/results.h"

using namespace plancha;
using namespace plancha::c;

const Model& plancha::c::bare(const plancha_model* model) {
  return std::visit(
      []<class Front>(const Front& front) -> const Model& {
        if constexpr (std::is_same_v<Front, Model>) {
          return front;
        } else {
          return front.model();
        }
      },
      required(model, "model")->front);
}

namespace {

template <class Text>
plancha_result embed(const plancha_model* model, const std::vector<Text>& texts, const char* json,
                     const Listener& listener) {
  EncodeOptions options = read_encode_options(json);
  options.progress = listener.progress();
  return to_result(front<Embedder>(model).encode(texts, options));
}

}  // namespace

plancha_status plancha_devices(plancha_result** result) {
  return hand_out(result, [] { return to_result(devices()); });
}

plancha_status plancha_options(plancha_result** result) { return hand_out(result, describe_options); }

plancha_status plancha_inspect(const char* name, const char* options, plancha_callback callback, void* user,
                               plancha_result** result) {
  return hand_out(result, [&] {
    LoadOptions load = read_load_options(options, nullptr);
    load.progress = Listener{callback, user}.progress();
    return to_result(inspect(required(name, "name"), load));
  });
}

plancha_status plancha_load(plancha_model_kind kind, const char* name, const char* options,
                            plancha_callback callback, void* user, plancha_model** model) {
  return hand_out(model, [&]() -> plancha_model {
    required(name, "name");
    Task task = Task::kAuto;
    LoadOptions load = read_load_options(options, kind == PLANCHA_BARE ? &task : nullptr);
    load.progress = Listener{callback, user}.progress();
    if (kind == PLANCHA_LLM) return {LLM(name, load)};
    if (kind == PLANCHA_EMBEDDER) return {Embedder(name, load)};
    if (kind == PLANCHA_RERANKER) return {Reranker(name, load)};
    if (kind == PLANCHA_CLASSIFIER) return {Classifier(name, load)};
    if (kind == PLANCHA_TRANSCRIBER) return {Transcriber(name, load)};
    if (kind == PLANCHA_BARE) return {Model(name, task, load)};
    fail(ErrorKind::kInvalidArgument, "{} is no kind of model", int(kind));
  });
}

plancha_status plancha_load_arrays(const char* config, const plancha_array* weights, size_t count,
                                   const char* options, plancha_callback callback, void* user,
                                   plancha_model** model) {
  return hand_out(model, [&] {
    Task task = Task::kAuto;
    LoadOptions load = read_load_options(options, &task);
    load.progress = Listener{callback, user}.progress();
    return Model(required(config, "config"), read_arrays(weights, count), task, load);
  });
}

plancha_status plancha_model_info(const plancha_model* model, plancha_result** result) {
  return hand_out(result, [&] {
    std::optional<SentenceSettings> sentence;
    if (const auto* embedder = std::get_if<Embedder>(&required(model, "model")->front))
      sentence = embedder->settings();
    if (const auto* reranker = std::get_if<Reranker>(&model->front)) sentence = reranker->settings();
    return to_result(bare(model).info(), bare(model).metrics(), sentence);
  });
}

plancha_status plancha_model_tokenizer(const plancha_model* model, plancha_tokenizer** tokenizer) {
  return hand_out(tokenizer, [&] { return front<LLM>(model).tokenizer(); });
}

void plancha_model_free(plancha_model* model) { delete model; }

plancha_status plancha_embed(const plancha_model* model, const char* const* texts, const size_t* sizes,
                             size_t count, const char* options, plancha_callback callback, void* user,
                             plancha_result** result) {
  return hand_out(result,
                  [&] { return embed(model, read_texts(texts, sizes, count), options, {callback, user}); });
}

plancha_status plancha_embed_tokens(const plancha_model* model, const int32_t* tokens, const size_t* lengths,
                                    size_t count, const char* options, plancha_callback callback, void* user,
                                    plancha_result** result) {
  return hand_out(result, [&] {
    return embed(model, read_sequences(tokens, lengths, count), options, {callback, user});
  });
}

plancha_status plancha_embed_images(const plancha_model* model, const plancha_image* images, size_t count,
                                    const char* options, plancha_callback callback, void* user,
                                    plancha_result** result) {
  return hand_out(result,
                  [&] { return embed(model, read_images(images, count), options, {callback, user}); });
}

plancha_status plancha_embed_each_token(const plancha_model* model, const char* const* texts,
                                        const size_t* sizes, size_t count, const char* options,
                                        plancha_callback callback, void* user, plancha_result** result) {
  return hand_out(result, [&] {
    EncodeOptions settings = read_encode_options(options);
    settings.progress = Listener{callback, user}.progress();
    return plancha_result{
        .matrices = front<Embedder>(model).token_embeddings(read_texts(texts, sizes, count), settings)};
  });
}

plancha_status plancha_similarity(const char* name, const float* first, size_t rows, const float* second,
                                  size_t others, size_t width, int pairwise, plancha_result** result) {
  return hand_out(result, [&] {
    return to_result(similarity(list(first, rows * width, "first"), list(second, others * width, "second"),
                                int64_t(width), required(name, "name"), pairwise != 0));
  });
}

plancha_status plancha_rerank(const plancha_model* model, const char* const* texts, const size_t* sizes,
                              size_t count, plancha_callback callback, void* user, plancha_result** result) {
  return plancha_rerank_with(model, texts, sizes, count, nullptr, callback, user, result);
}

plancha_status plancha_rerank_with(const plancha_model* model, const char* const* texts, const size_t* sizes,
                                   size_t count, const char* options, plancha_callback callback, void* user,
                                   plancha_result** result) {
  return hand_out(result, [&] {
    if (count % 2 != 0) fail(ErrorKind::kInvalidArgument, "{} texts do not make pairs", count);
    std::vector<std::string> all = read_texts(texts, sizes, count);
    std::vector<TextPair> pairs;
    for (size_t i = 0; i < count; i += 2) pairs.push_back({std::move(all[i]), std::move(all[i + 1])});
    return to_result(front<Reranker>(model).predict(pairs, Listener{callback, user}.progress(),
                                                    read_rerank_options(options)));
  });
}

plancha_status plancha_classify(const plancha_model* model, const char* const* texts, const size_t* sizes,
                                size_t count, plancha_callback callback, void* user,
                                plancha_result** result) {
  return hand_out(result, [&] {
    const Classifier& classifier = front<Classifier>(model);
    const std::vector<std::string> all = read_texts(texts, sizes, count);
    const ProgressCallback progress = Listener{callback, user}.progress();
    return bare(model).info().task == Task::kTokenClassification
               ? to_result(classifier.entities(all, progress))
               : to_result(classifier.classify(all, progress));
  });
}

plancha_status plancha_forward(const plancha_model* model, const char* inputs, int hidden_states,
                               plancha_callback callback, void* user, plancha_result** result) {
  return plancha_forward_with(model, inputs, nullptr, 0, hidden_states, callback, user, result);
}

plancha_status plancha_forward_with(const plancha_model* model, const char* inputs,
                                    const plancha_array* arrays, size_t count, int hidden_states,
                                    plancha_callback callback, void* user, plancha_result** result) {
  return hand_out(result, [&] {
    return to_result(bare(model).forward(read_inputs(inputs, read_arrays(arrays, count)), hidden_states,
                                         Listener{callback, user}.progress()));
  });
}

plancha_status plancha_input_embeddings(const plancha_model* model, const int32_t* tokens, size_t count,
                                        int stored, plancha_result** result) {
  return hand_out(result, [&] {
    return to_result(bare(model).input_embeddings(list(tokens, count, "tokens"), stored != 0));
  });
}
