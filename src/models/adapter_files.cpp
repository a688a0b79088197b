// Reads adapters as PEFT and llama.cpp write them.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/folder.h"
#include "checkpoint/gguf.h"
#include "checkpoint/safetensors.h"
#include "models/adapter.h"
#include "models/family.h"
#include "text/tokenizer/pattern.h"

namespace plancha::models {
namespace {

constexpr int kMostRank = 1024;

// Keys that only shape the training, or whose effect shows in the tensors. Any other must be unset.
// clang-format off
constexpr std::string_view kHarmlessPeftKeys[] = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "corda_config", "ensure_weight_tying",
    "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "loftq_config", "lora_alpha", "lora_dropout", "lora_ga_config", "megatron_core",
    "modules_to_save", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision",
    "runtime_config", "target_modules", "task_type", "unsloth_fixed", "use_rslora"};
// clang-format on

void check_peft_settings(const Config& settings) {
  const auto refuse = [&](std::string_view key, std::string_view why = "") {
    settings.refuse(key, formatted("= {:.60} is not supported{}", settings.get(key).dump(), why),
                    ErrorKind::kUnsupported);
  };
  if (settings.get<std::string>("peft_type", "LORA") != "LORA") refuse("peft_type", ": only LORA is");
  for (const std::string& key : settings.keys()) {
    const nlohmann::json& value = settings.json()[key];
    if (!std::ranges::contains(kHarmlessPeftKeys, key) && value != false && !value.empty()) refuse(key);
  }
  if (const auto start = settings.find("init_lora_weights"); start && start->is_string()) {
    const std::string kind = lower_case(start->as<std::string>());
    if (kind != "gaussian" && kind != "eva" && kind != "orthogonal")
      refuse("init_lora_weights", ": it changes the base weights too, unless peft converts the adapter");
  }
}

// peft takes the first pattern that fits, in the file's order.
double lora_alpha(const Config& settings, const nlohmann::ordered_json& ordered, const std::string& module) {
  const auto patterns = settings.get<Config>("alpha_pattern", {});
  if (patterns.keys().empty()) return settings.get<double>("lora_alpha", 8);
  for (const auto& entry : ordered["alpha_pattern"].items()) {
    bool fits = false;
    text::regex_pattern(formatted(R"(\A(.*\.)?({})\z)", entry.key()))(module,
                                                                      [&](size_t, size_t) { fits = true; });
    if (fits) return patterns.get<double>(entry.key());
  }
  return settings.get<double>("lora_alpha", 8);
}

std::string_view after_first_dot(std::string_view name) { return name.substr(name.find('.') + 1); }

// A file and an adapter may each have or lack the base model's prefix.
const Tensor* find_base_tensor(const Tensors& tensors, std::string_view name) {
  constexpr std::string_view kInner = "language_model.";
  if (const size_t at = name.find(kInner); at != name.npos) name.remove_prefix(at + kInner.size());
  for (const std::string_view candidate : {name, after_first_dot(name)})
    if (const auto found = tensors.find(candidate); found != tensors.end()) return &found->second;
  for (const auto& [stored, tensor] : tensors)
    if (after_first_dot(stored) == name && !stored.starts_with("mtp.")) return &tensor;
  return name == "lm_head.weight" ? find_base_tensor(tensors, "model.embed_tokens.weight") : nullptr;
}

class AdapterFile {
 public:
  AdapterFile(std::string name, Tensors tensors, const Checkpoint& base)
      : model(text_model(base)), adapter{std::move(name)}, tensors_(std::move(tensors)) {}

  /// Takes each pair of tensors whose names end so. `locate` gets what comes before, and finds its matrix.
  void take_pairs(std::string_view a_ending, std::string_view b_ending,
                  const std::function<const Tensor*(const std::string&, LowRankUpdate&)>& locate) {
    for (const auto& [name, a] : Tensors(tensors_)) {
      if (!name.ends_with(a_ending)) continue;
      const std::string stem = name.substr(0, name.size() - a_ending.size());
      const auto b = tensors_.extract(stem + std::string(b_ending));
      if (!b) refuse(name, formatted("has no {} beside it", b_ending.substr(1)), ErrorKind::kBadFile);
      LowRankUpdate update{.name = name, .a = a, .b = b.mapped()};
      if (a.shape.size() != 2 || update.b.shape.size() != 2 || a.rows() != update.b.columns())
        refuse(name, "and its partner are not two matrices of one rank");
      if (a.rows() > kMostRank) refuse(name, formatted("has a rank above {}", kMostRank));
      const Tensor* matrix = locate(stem, update);
      if (!matrix) refuse(name, formatted("matches no weight of {} that can be adapted", model.name));
      const std::vector<int64_t> shape = {update.b.rows(), a.columns()}, flipped = {shape[1], shape[0]};
      if (matrix->shape != shape && matrix->shape != flipped)
        refuse(name,
               formatted("is for a weight of [{}], but {} has one of [{}]", join(shape, ", "), model.name,
                         join(matrix->shape, ", ")),
               ErrorKind::kBadFile);
      update.matrix = *matrix;
      adapter.updates.push_back(std::move(update));
      tensors_.erase(name);
    }
  }

  /// All that is left must be a copy of the model's own.
  Adapter finish(const std::function<const Tensor*(const std::string&)>& original) {
    for (const auto& [name, tensor] : tensors_) {
      const Tensor* own = original(name);
      if (own && (same_bytes(*own, tensor) ||
                  (own->format != tensor.format && own->to_floats() == tensor.to_floats())))
        continue;
      refuse(name,
             "is not a low-rank update of a linear layer. What modules_to_save, biases or embeddings "
             "change cannot be applied: merge this adapter with peft");
    }
    if (adapter.updates.empty()) fail(ErrorKind::kBadFile, "the adapter {} has no weights", adapter.name);
    return std::move(adapter);
  }

  [[noreturn]] void refuse(std::string_view tensor, std::string_view problem,
                           ErrorKind kind = ErrorKind::kUnsupported) const {
    fail(kind, "the adapter {}: the tensor {:.200} {}", adapter.name, tensor, problem);
  }

  const Checkpoint model;
  Adapter adapter;

 private:
  Tensors tensors_;
};

std::string without_text(std::string name, std::string_view part) {
  const size_t at = name.find(part);
  return at == name.npos ? name : name.erase(at, part.size());
}

Adapter read_peft(const std::string& name, const std::filesystem::path& path, const Checkpoint& base) {
  constexpr std::string_view kWrapper = "base_model.model.";
  const Checkpoint folder{.name = name, .folder = path};
  const auto settings = folder.read_config(kAdapterConfigFile);
  if (!settings) fail(ErrorKind::kNotFound, "{} is no adapter: it has no {}", name, kAdapterConfigFile);
  check_peft_settings(*settings);
  if (!folder.has_file(kAdapterWeightsFile))
    fail(ErrorKind::kNotFound, "the adapter {} has no {}", name, kAdapterWeightsFile);
  const auto ordered = nlohmann::ordered_json::parse(*folder.read_file(kAdapterConfigFile), nullptr, false);
  AdapterFile file(name, read_safetensors(path / kAdapterWeightsFile), base);
  file.take_pairs(".lora_A.weight", ".lora_B.weight", [&](const std::string& stem, LowRankUpdate& update) {
    const std::string module = without_text(stem, kWrapper);
    const auto rank = double(update.a.rows());
    update.scale = float(lora_alpha(*settings, ordered, module) /
                         (settings->get<bool>("use_rslora", false) ? std::sqrt(rank) : rank));
    return find_base_tensor(file.model.tensors, module + ".weight");
  });
  return file.finish([&](const std::string& tensor) {
    return find_base_tensor(file.model.tensors, without_text(without_text(tensor, kWrapper), ".base_layer"));
  });
}

Adapter read_gguf_adapter(const std::string& name, const std::filesystem::path& path,
                          const Checkpoint& base) {
  const auto [metadata, tensors] = read_gguf(path);
  if (metadata.get<std::string>("adapter.type", "") != "lora")
    fail(ErrorKind::kBadFile, "{} is a GGUF file, but no LoRA adapter", name);
  if (const char* key = "adapter.alora.invocation_tokens"; metadata.has(key))
    metadata.refuse(key, "is set: activated LoRA is not supported", ErrorKind::kUnsupported);
  AdapterFile file(name, tensors, base);
  const Config& config = file.model.config;
  const GgufForm& form = family_of(config).gguf;
  if (const auto stated = metadata.get<std::string>("general.architecture"); stated != form.architecture)
    metadata.refuse("general.architecture",
                    formatted("is '{:.40}', but {} is '{}'", stated, base.name, form.architecture));
  const auto alpha = metadata.get<float>("adapter.lora.alpha", 0);
  file.take_pairs(".lora_a", ".lora_b", [&](const std::string& stem, LowRankUpdate& update) -> const Tensor* {
    update.scale = alpha != 0 ? alpha / float(update.a.rows()) : 1;
    if (const auto own = base.gguf_tensors.find(stem); own != base.gguf_tensors.end()) return &own->second;
    // A family whose layouts its table alone does not give leaves those tensors out of it.
    const auto renamed = name_from_gguf(form, stem);
    if (!renamed) return nullptr;
    if (renamed->entry->layout == GgufTensorName::kInterleaved) {
      const int usual = size_in(config, "hidden_size") / size_in(config, "num_attention_heads");
      update.b = reorder_for_rope(update.b, size_in(config, "head_dim", usual), RopeOrder::kHalves);
    }
    return find_base_tensor(file.model.tensors, renamed->name);
  });
  return file.finish([](const std::string&) { return nullptr; });
}

}  // namespace

Adapter read_adapter(std::string name, const std::filesystem::path& path, const Checkpoint& base) {
  std::error_code unreadable;
  return (std::filesystem::is_directory(path, unreadable) ? read_peft : read_gguf_adapter)(name, path, base);
}

}  // namespace plancha::models
