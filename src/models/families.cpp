// Finds a model's family, or says why it has none.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "models/family.h"
#include "models/files.h"
#include "models/mixture.h"

namespace plancha::models {
namespace {

const std::vector<Family>& families() {
  static const std::vector<Family> kAll = {
#define FAMILY(name) name(),
#include "models/families.inc"
#undef FAMILY
  };
  return kAll;
}

// What is not built, and keys that show it in config.json or, after the architecture, in GGUF.
constexpr std::pair<std::string_view, std::string_view> kSigns[] = {
    {"kv_lora_rank", "latent attention"},
    {"attention.kv_lora_rank", "latent attention"},
    {"num_experts", "another kind of experts"},
    {"num_local_experts", "another kind of experts"},
    {"n_routed_experts", "another kind of experts"},
    {"expert_count", "another kind of experts"},
    {"linear_conv_kernel_dim", "another kind of linear attention"},
    {"full_attention_interval", "another kind of linear attention"},
    {"state_size", "Mamba layers"},
    {"ssm_state_size", "Mamba layers"},
    {"mamba_d_state", "Mamba layers"},
    {"ssm.state_size", "Mamba layers"}};

bool has_towers(const Config& config) {
  const auto type = config.get<std::string>("model_type", "");
  return !type.empty() && std::ranges::contains(families(), type, &Family::wrapper);
}

// text_config, and what is said only of the whole model.
Config text_config(const Config& whole) {
  // Qwen2.5-VL was published with these settings at the top.
  const bool is_flat = !whole.has("text_config") && whole.has("num_hidden_layers");
  const auto stated = is_flat ? whole : whole.get<Config>("text_config", {});
  nlohmann::json text = stated.json();
  if (is_flat || !stated.has("model_type")) text["model_type"] = family_of(whole).model_types.front();
  for (const char* key : {"architectures", "id2label", "num_labels", "is_causal"})
    if (whole.has(key)) text[key] = whole.json()[key];
  if (whole.get<bool>("tie_word_embeddings", true)) text["tie_word_embeddings"] = true;
  return {std::move(text), whole.file()};
}

// Takes a whole model's path off a tensor's name. Returns whether it is the text model's.
bool rename_for_text(std::string& name) {
  // transformers has saved both "language_model.model." and "model.language_model.".
  for (const std::string_view inner : {"language_model.", "model.text_model."}) {
    const size_t at = name.find(inner);
    if (at == name.npos) continue;
    name.erase(0, at + inner.size());
    if (!name.starts_with("model.") && !name.starts_with("lm_head.")) name.insert(0, "model.");
    return true;
  }
  constexpr std::array kStarts = {"lm_head.", "score.", "model.embed_tokens.", "model.layers.",
                                  "model.norm."};
  return name.contains("mtp.") ||
         std::ranges::any_of(kStarts, [&](const char* it) { return name.starts_with(it); });
}

[[noreturn]] void refuse_unknown(const Config& config, std::string_view key, const Config& settings,
                                 const std::string& prefix, const std::vector<std::string_view>& known) {
  const auto* sign = std::ranges::find_if(kSigns, [&](const auto& it) {
    const auto value = settings.find(prefix + std::string(it.first));
    return value && value->json() != 0;
  });
  const auto name = config.get<std::string>(key);
  // A family's relatives start with its name, as qwen3_moe does.
  const auto shared = [&](std::string_view it) { return std::ranges::mismatch(it, name).in1 - it.begin(); };
  const std::string_view relative = std::ranges::max(known, {}, shared);
  config.refuse(
      key,
      formatted("'{:.60}' is not supported{}{}", name,
                sign != std::end(kSigns) ? formatted(": it has {}", sign->second)
                                         : formatted("; these are: {}", join(known, ", ")),
                shared(relative) >= 4 ? formatted(". The nearest family that runs is {}", relative) : ""),
      ErrorKind::kUnsupported);
}

}  // namespace

const Family& family_of(const Config& config) {
  const auto model_type = config.get<std::string>("model_type");
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (std::ranges::contains(family.model_types, model_type) ||
        (!model_type.empty() && family.wrapper == model_type))
      return family;
    for (const std::string_view name : family.model_types)
      if (!std::ranges::contains(known, name)) known.push_back(name);
  }
  refuse_unknown(config, "model_type", config.get<Config>("text_config", config), "", known);
}

const Family& gguf_family(const Config& metadata) {
  const auto architecture = metadata.get<std::string>("general.architecture");
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    for (const std::string_view name : {family.gguf.architecture, family.encoder_gguf.architecture}) {
      if (name.empty() || std::ranges::contains(known, name)) continue;
      if (name == architecture) return family;
      known.push_back(name);
    }
  }
  refuse_unknown(metadata, "general.architecture", metadata, architecture + '.', known);
}

Config model_config(const Config& config) {
  const Config text = has_towers(config) ? text_config(config) : config;
  nlohmann::json settings = nlohmann::json::parse(family_of(text).defaults);
  for (const auto& [key, other] : family_of(text).other_keys)
    if (text.has(other)) settings[key] = text.json()[other];
  settings.update(text.json());
  return {std::move(settings), config.file()};
}

Checkpoint text_model(const Checkpoint& checkpoint) {
  Checkpoint text{checkpoint.name, model_config(checkpoint.config)};
  const bool towers = has_towers(checkpoint.config);
  const Family& family = family_of(text.config);
  for (const auto& [stored, tensor] : checkpoint.tensors) {
    std::string name = stored;
    if (!rename_for_text(name) && towers) continue;
    if (name.starts_with("model.mtp.")) name.erase(0, name.find("mtp."));
    if (name.starts_with("mtp.") && !family.predicts) continue;
    for (const auto& [older, newer] : family.older_names)
      if (const size_t at = name.find(older); at != name.npos) name.replace(at, older.size(), newer);
    if (!text.tensors.emplace(name, tensor).second)
      fail(ErrorKind::kBadFile, "{}: the tensor {} is there under two names", checkpoint.name, name);
  }
  stack_experts(text.tensors);
  return text;
}

Config generation_config(const Checkpoint& checkpoint) {
  const Config& config = checkpoint.config;
  if (checkpoint.generation || !has_towers(config)) return checkpoint.generation.value_or(config);
  nlohmann::json settings = text_config(config).json();
  for (const std::string& key : config.keys())
    if (!config.get(key).is_object()) settings[key] = config.json()[key];
  return {std::move(settings), config.file()};
}

// A family reads its settings before its tensors, so it meets all that it would refuse before it misses one.
void check_supported(const Config& config) {
  try {
    // A kernel of the user's may yet replace the activation.
    build_network({.name = config.file(), .config = config}, {.activation = Custom()});
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kUnsupported) throw;
  }
}

}  // namespace plancha::models
