#pragma once

#include <nlohmann/json.hpp>

#include "models/family.h"

// A GGUF file on its way to or from a Checkpoint, as a family's file sees it.
namespace plancha::models {

using Json = nlohmann::json;
using enum WeightRole::Kind;
using enum GgufTensorName::Layout;
using enum GgufSetting::Kind;

/// Builds a checkpoint's config and tensors. What the metadata does not say is read from the tensors.
struct GgufImport {
  const Config metadata;
  GgufForm form;
  Tensors tensors;  // under GGUF's names
  Checkpoint checkpoint;
  Json config;
  std::set<std::string, std::less<>> asked;  // a setting that nothing asks for is refused

  // The names of settings follow "ARCHITECTURE.".
  std::optional<Config> find(std::string_view name);
  template <class T>
  T get(std::string_view name, std::optional<T> fallback = {}) {
    const auto value = find(name);
    if (!value && !fallback) refuse(name, "is missing", ErrorKind::kBadFile);
    return value ? value->as<T>() : *fallback;
  }
  /// A setting that has one value for every layer, or one a layer.
  template <class T>
  std::vector<T> by_layer(std::string_view name) {
    const size_t layers = std::min(config["num_hidden_layers"].get<int>(), kMostLayers);
    std::vector<T> values;
    for (const Config& value : get<std::vector<Config>>(name)) values.push_back(value.as<T>());
    if (values.size() == 1) values.resize(layers, T(values.front()));
    if (values.size() != layers) refuse(name, "must have an entry a layer", ErrorKind::kBadFile);
    return values;
  }
  /// Refuses any other value of a setting.
  void expect(std::string_view name, const Json& value);
  /// Settings whose names start with any of these change nothing.
  void ignore(std::initializer_list<std::string_view> starts);
  [[noreturn]] void refuse(std::string_view name, std::string_view problem,
                           ErrorKind kind = ErrorKind::kUnsupported) const;
  bool has(std::string_view tensor) const { return tensors.contains(tensor); }
  /// If there is such a weight or bias, its rows become these: so many each, and the rest for the last.
  void divide(const std::string& prefix, std::string_view whole,
              std::initializer_list<std::pair<std::string_view, int64_t>> parts, std::string_view last);
};

/// Writes a checkpoint's settings and tensors, and refuses any setting that the file would silently lose.
struct GgufExport {
  const Checkpoint& checkpoint;
  const Network& network;
  GgufForm form;
  const Config config;
  Tensors tensors;  // under Hugging Face's names
  Json metadata;

  Json& setting(std::string_view name);
  /// Replaces the starts of tensors' names, by each pair in turn. Those that end up under "cls." are left
  /// out.
  void rename_tensors(std::initializer_list<std::pair<std::string_view, std::string_view>> starts);
  /// Refuses a key of the config, or of a part of it, that has none of these values.
  void require(std::string_view key, std::initializer_list<Json> values) const;
  static void require(const Config& place, std::string_view key, std::initializer_list<Json> values,
                      std::string_view what = "which");
  /// A value in the type that llama.cpp wants for that key: JSON may write 8.0 as 8.
  static Json typed(const Config& place, std::string_view key);
};

/// What sentence-transformers' files and a classifier's labels say.
void read_gguf_head(GgufImport& file);
/// Returns the modules' tensors, under GGUF's names.
Tensors write_gguf_head(GgufExport& file);

/// Ours: all of generation_config.json, as text.
constexpr std::string_view kGgufGenerationKey = "plancha.generation_config";
constexpr std::string_view kGgufSuppressedKey = "tokenizer.ggml.suppress_tokens";

/// GGUF's name for a setting, and Hugging Face's.
using KeyPair = std::pair<std::string_view, std::string_view>;
constexpr std::array<KeyPair, 5> kGgufSamplingKeys = {
    {{"general.sampling.temp", "temperature"},
     {"general.sampling.top_k", "top_k"},
     {"general.sampling.top_p", "top_p"},
     {"general.sampling.min_p", "min_p"},
     {"general.sampling.penalty_repeat", "repetition_penalty"}}};

}  // namespace plancha::models
