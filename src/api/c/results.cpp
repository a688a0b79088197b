#include "api/c/results.h"

#include <nlohmann/json.hpp>

#include "options/table.h"

namespace plancha {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeviceInfo, id, name, kind, driver, tiers, memory)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CachedModel, name, path, bytes, modified)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Removal, folder, files, bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ModelInfo, name, model_type, config, generation_config, labels, layers,
                                   hidden_size, heads, kv_heads, head_dim, vocab_size, context, parameters,
                                   weight_bytes, cache_bytes_per_token, state_bytes, formats, device, path,
                                   images, fits, host_bytes, context_that_fits, adapters)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Metrics, healthy, failure, running, waiting, pages_in_use, pages_cached,
                                   pages_allocated, page_bytes, steps, prompt_tokens, cached_tokens,
                                   generated_tokens, drafted_tokens, accepted_tokens, preemptions, reloads,
                                   encoded_images, tower_microseconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SentenceSettings, prompts, default_prompt_name, max_length, dimensions,
                                   truncate_dim, similarity)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ToolCall, index, id, name, arguments)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TokenScore, token, log_probability)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TokenScores, chosen, alternatives)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Completion, content, reasoning, tool_calls, index, tokens, logprobs,
                                   prompt_tokens, cached_tokens, score)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Entity, entity_group, score, word, start, end)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tagged, entities, tokens)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Word, word, start, end)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Segment, start, end, text, tokens, words, window_start, temperature,
                                   avg_logprob, compression_ratio, no_speech_prob)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Transcript, text, language, duration, segments)

namespace c {
namespace {

using nlohmann::json;

// A path or a driver's name need not be UTF-8.
std::string dump(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

template <class T>
const char* type_name(const T*) {
  return std::same_as<T, bool>                       ? "flag"
         : std::integral<T>                          ? "integer"
         : std::floating_point<T>                    ? "number"
         : std::same_as<T, std::string>              ? "text"
         : std::same_as<T, std::vector<std::string>> ? "texts"
         : std::same_as<T, Tokens>                   ? "token ids"
         : std::same_as<T, std::vector<Tokens>>      ? "lists of token ids"
         : std::same_as<T, EarlyStopping>            ? "flag or never"
                                                     : "numbers by token id";
}

template <class T>
const char* type_name(const std::optional<T>*) {
  return type_name(static_cast<const T*>(nullptr));
}

template <class Options>
json describe(Options options) {
  json rows = json::array();
  for (const Option& option : table_of(options)) {
    const char* type = std::visit([](const auto* value) { return type_name(value); }, option.value);
    rows.push_back({{"name", option.name},
                    {"type", option.is(Option::kJson) ? "JSON" : type},
                    {"limits", option.limits()},
                    {"help", option.help},
                    {"flags", option.flags()},
                    {"fields", option.fields},
                    {"transformers", option.is(Option::kTransformers)}});
  }
  return rows;
}

}  // namespace

plancha_result describe_options() {
  return {dump({{"load", describe(LoadOptions())}, {"generate", describe(GenerateOptions())}})};
}

plancha_result to_result(const std::vector<DeviceInfo>& devices) { return {dump(devices)}; }

plancha_result to_result(const std::vector<CachedModel>& models) {
  json list = json::array();
  for (const CachedModel& model : models)
    list.emplace_back(model).update({{"model_type", model.info.model_type},
                                     {"task", task_name(model.info.task)},
                                     {"parameters", model.info.parameters}});
  return {dump(list)};
}

plancha_result to_result(const Removal& removal) { return {dump(removal)}; }

plancha_result to_result(const ModelInfo& info, const std::optional<Metrics>& metrics,
                         const std::optional<SentenceSettings>& sentence) {
  json object = info;
  object["task"] = task_name(info.task);
  if (metrics) object["metrics"] = *metrics;
  if (sentence) object["sentence"] = *sentence;
  return {dump(object)};
}

plancha_result to_result(std::vector<Completion> completions) {
  plancha_result result;
  json objects = json::array();
  for (Completion& completion : completions) {
    json& reason = objects.emplace_back(completion)["finish_reason"];
    if (completion.finish_reason) reason = finish_reason_name(*completion.finish_reason);
    result.texts.push_back(std::move(completion.content));
    result.tokens.push_back(std::move(completion.tokens));
  }
  result.json = dump(objects);
  return result;
}

plancha_result to_result(Generated generated) {
  plancha_result result = to_result(std::move(generated.completions));
  json object = {{"completions", json::parse(result.json)}, {"beam_indices", generated.beam_indices}};
  for (const auto& [name, steps] :
       {std::pair("logits", &generated.logits), std::pair("scores", &generated.scores)}) {
    for (Matrix& step : *steps) {
      object[name].push_back(result.matrices.size());
      result.matrices.push_back(std::move(step));
    }
  }
  result.json = dump(object);
  return result;
}

plancha_result to_result(const std::vector<Transcript>& transcripts) {
  plancha_result result{dump(transcripts)};
  for (const Transcript& transcript : transcripts)
    for (const char* format : {"txt", "srt", "vtt"})
      result.texts.push_back(format_transcript(transcript, format));
  return result;
}

plancha_result to_result(Matrix matrix) {
  plancha_result result;
  result.matrices.push_back(std::move(matrix));
  return result;
}

plancha_result to_result(std::vector<Forward> forwards) {
  plancha_result result;
  const auto keep = [&](Matrix& matrix) {
    result.matrices.push_back(std::move(matrix));
    return result.matrices.size() - 1;
  };
  json objects = json::array();
  for (Forward& forward : forwards) {
    json& object = objects.emplace_back(json::object());
    for (const auto& [name, matrix] :
         {std::pair("logits", &forward.logits), std::pair("last_hidden_state", &forward.last_hidden_state),
          std::pair("pooler_output", &forward.pooler_output),
          std::pair("encoder_last_hidden_state", &forward.encoder_last_hidden_state)}) {
      if (matrix->rows > 0) object[name] = keep(*matrix);
    }
    for (Matrix& layer : forward.hidden_states) object["hidden_states"].push_back(keep(layer));
    for (Matrix& layer : forward.encoder_hidden_states)
      object["encoder_hidden_states"].push_back(keep(layer));
  }
  result.json = dump(objects);
  return result;
}

plancha_result to_result(Encoded encoded) {
  plancha_result result = to_result(std::move(encoded.values));
  result.json = dump({{"tokens", encoded.tokens}});
  return result;
}

plancha_result to_result(const Tagged& tagged) { return {dump(tagged)}; }

}  // namespace c
}  // namespace plancha
