#include "checkpoint/scheme.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace plancha {
namespace {

constexpr const char* kSchemeKey = "quantization_config";

// Refuses the key unless it is absent or has one of these values, in either case.
void expect_among(const Config& settings, std::string_view key,
                  std::initializer_list<nlohmann::json> values) {
  const auto stated = settings.find(key);
  if (!stated) return;
  const nlohmann::json value =
      stated->is_string() ? nlohmann::json(lower_case(stated->as<std::string>())) : stated->json();
  if (std::ranges::count(values, value) == 0)
    settings.refuse(key, formatted("is {:.60}, which is not supported", stated->dump()),
                    ErrorKind::kUnsupported);
}

void expect_unset(const Config& settings, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) expect_among(settings, key, {false, nlohmann::json::object()});
}

void add_group(Scheme& scheme, const Config& settings, int64_t fallback) {
  const auto size = settings.get<int64_t>("group_size", fallback);
  if (size > 0) scheme.group_columns.push_back(size);  // else a row is one group
}

void add_block(Scheme& scheme, const Config& settings, std::string_view key, std::vector<int64_t> fallback) {
  const auto block = settings.get<std::vector<int64_t>>(key, std::move(fallback));
  if (block.empty()) return;
  if (block.size() != 2 || std::ranges::min(block) <= 0) settings.refuse(key, "must be two positive sizes");
  scheme.block_rows.push_back(block[0]);
  scheme.group_columns.push_back(block[1]);
}

Scheme fp8_scheme(const Config& settings) {
  Scheme scheme{Scheme::kFp8};
  expect_among(settings, "fmt", {"e4m3"});
  expect_among(settings, "expert_dtype", {"fp8"});
  add_block(scheme, settings, "weight_block_size", {128, 128});
  return scheme;
}

Scheme awq_scheme(const Config& settings) {
  Scheme scheme{Scheme::kAwq};
  for (const char* key : {"version", "format", "checkpoint_format"}) expect_among(settings, key, {"gemm"});
  expect_among(settings, "bits", {4});
  expect_among(settings, "zero_point", {true});
  if (settings.get<std::string>("backend", "") == "llm-awq") expect_unset(settings, {"backend"});
  add_group(scheme, settings, 128);
  return scheme;
}

Scheme gptq_scheme(const Config& settings) {
  Scheme scheme{Scheme::kGptq};
  for (const char* key : {"checkpoint_format", "format"}) expect_among(settings, key, {"gptq", "gptq_v2"});
  const auto format =
      settings.get<std::string>("checkpoint_format", settings.get<std::string>("format", "gptq"));
  scheme.zeros_less_one = lower_case(format) == "gptq";
  expect_among(settings, "bits", {2, 3, 4, 8});
  expect_among(settings, "pack_dtype", {"int32"});
  expect_unset(settings, {"is_marlin_format", "rotation", "adapter"});
  add_group(scheme, settings, 128);
  return scheme;
}

Scheme compressed_tensors_scheme(const Config& settings) {
  Scheme scheme{Scheme::kCompressedTensors};
  const auto expect_format = [](const Config& place) {
    expect_among(place, "format",
                 {"dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized",
                  "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"});
  };
  expect_format(settings);
  expect_unset(settings, {"transform_config"});
  expect_among(settings.get<Config>("sparsity_config", {}), "format", {"dense"});
  const auto groups = settings.get<Config>("config_groups", {});
  for (const std::string& name : groups.keys()) {
    expect_format(groups.get(name));
    const auto weights = groups.get(name).get<Config>("weights", {});
    expect_among(weights, "strategy", {"tensor", "channel", "group", "tensor_group", "block"});
    if (weights.get<std::string>("type", "int") == "int")
      expect_among(weights, "num_bits", {2, 3, 4, 5, 6, 7, 8});
    else
      expect_among(weights, "num_bits", {4, 8});
    add_group(scheme, weights, 0);
    add_block(scheme, weights, "block_structure", {});
  }
  return scheme;
}

Scheme model_opt_scheme(const Config& settings) {
  const auto expect_algorithm = [](const Config& place) {
    expect_among(
        place, "quant_algo",
        {"fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4", "mixed_precision"});
  };
  expect_algorithm(settings);
  const auto layers = settings.get<Config>("quantized_layers", {});
  for (const std::string& name : layers.keys()) expect_algorithm(layers.get(name));
  return {Scheme::kModelOpt, {128}, {16, 128}};
}

constexpr std::pair<std::string_view, Scheme (*)(const Config&)> kMethods[] = {
    {"fp8", fp8_scheme},
    {"awq", awq_scheme},
    {"gptq", gptq_scheme},
    {"compressed-tensors", compressed_tensors_scheme},
    {"modelopt", model_opt_scheme},
    {"mxfp4", [](const Config&) { return Scheme{Scheme::kMxfp4, {}, {kBlockWeights}}; }}};

}  // namespace

std::optional<Config> find_scheme(const Config& config) {
  return config.has(kSchemeKey) ? config.find(kSchemeKey)
                                : config.get<Config>("text_config", {}).find(kSchemeKey);
}

Config without_scheme(const Config& config) {
  if (!find_scheme(config)) return config;
  nlohmann::json rest = config.json();
  rest.erase(kSchemeKey);
  if (config.has("text_config") && config.get("text_config").is_object())
    rest["text_config"].erase(kSchemeKey);
  return {std::move(rest), config.file()};
}

Config with_model_opt(const Config& config, const Config& file) {
  if (find_scheme(config)) return config;
  const Config settings = file.get("quantization");
  if (!settings.is_object()) file.refuse("quantization", "must be an object");
  nlohmann::json whole = config.json();
  whole[kSchemeKey] = settings.json();
  whole[kSchemeKey]["quant_method"] = "modelopt";
  return {std::move(whole), config.file()};
}

std::optional<Scheme> read_scheme(const Config& config) {
  const auto settings = find_scheme(config);
  if (!settings) return std::nullopt;
  const auto method = settings->get<std::string>("quant_method", "");
  std::vector<std::string_view> known;
  for (const auto& [name, read] : kMethods) {
    known.push_back(name);
    if (lower_case(method) != name) continue;
    Scheme scheme = read(*settings);
    scheme.conv1d = config.get<std::string>("model_type", "") == "gpt2";
    return scheme;
  }
  settings->refuse("quant_method",
                   formatted("'{:.60}' is not supported; these are: {}", method, join(known, ", ")),
                   ErrorKind::kUnsupported);
}

}  // namespace plancha
