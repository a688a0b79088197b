#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/export.h"
#include "checkpoint/gguf_families.h"
#include "checkpoint/gguf_model.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

using Json = nlohmann::json;

// Buffers, and the heads of BERT's pre-training, for which GGUF has no place.
bool is_left_out(std::string_view name) {
  return name.starts_with("cls.") ||
         std::ranges::any_of(std::array{".inv_freq", ".original_inv_freq", ".attn.bias", ".attn.masked_bias",
                                        ".position_ids", ".token_type_ids"},
                             [&](const char* ending) { return name.ends_with(ending); });
}

// general.file_type, by the commonest format.
int file_type(const Tensors& tensors, const std::optional<Recipe>& recipe) {
  static const std::map<Format, int> kTypes = {
      {Format::kF32, 0},     {Format::kF16, 1},     {Format::kQ4_0, 2},  {Format::kQ4_1, 3},
      {Format::kQ8_0, 7},    {Format::kQ5_0, 8},    {Format::kQ5_1, 9},  {Format::kQ2_K, 10},
      {Format::kQ3_K, 12},   {Format::kQ4_K, 15},   {Format::kQ5_K, 17}, {Format::kQ6_K, 18},
      {Format::kIQ4_NL, 25}, {Format::kIQ4_XS, 30}, {Format::kBF16, 32}};
  std::array<int64_t, kFormatCount> weights{};
  for (const auto& [name, tensor] : tensors) weights[int(tensor.format)] += tensor.rows() * tensor.columns();
  return kTypes.at(recipe ? recipe->base() : Format(std::ranges::max_element(weights) - weights.begin()));
}

// Writes a checkpoint's settings and tensors, and refuses any setting that the file would silently lose.
class Exporter {
 public:
  Exporter(const Checkpoint& checkpoint, const GgufFamily& family)
      : checkpoint_(checkpoint), config_(checkpoint.config), family_(family) {}

  GgufFile run(const std::optional<Recipe>& recipe, std::optional<Format> format) {
    write_settings();
    if (family_.architecture == "gpt2") {
      write_gpt2();
    } else if (family_.architecture == "bert") {
      write_bert();
    } else if (family_.architecture == "t5") {
      write_t5();
    } else {
      write_llama();
    }
    const Tensors tensors = write_tensors(recipe, format);
    if (tensors.contains("cls.output.weight")) write_labels(tensors.at("cls.output.weight").rows());
    write_pooling();
    write_text_settings(tensors);
    metadata_["general.file_type"] = file_type(tensors, recipe);
    return {Config(std::move(metadata_), checkpoint_.name), tensors};
  }

 private:
  Json& setting(std::string_view name) { return metadata_[fmt::format("{}.{}", family_.architecture, name)]; }

  static void require(const Config& config, std::string_view key, std::initializer_list<Json> values) {
    if (const auto value = config.find(key); value && std::ranges::count(values, value->json()) == 0)
      config.refuse(key, fmt::format("is {:.40}, which GGUF cannot record", value->dump()),
                    ErrorKind::kUnsupported);
  }

  void write_settings() {
    metadata_ = {{"general.architecture", family_.architecture},
                 {"general.name", std::filesystem::path(checkpoint_.name).filename().string()},
                 {"general.quantization_version", 2}};
    for (const auto& [gguf, hugging_face, kind] : family_.settings) {
      if (kind == GgufSetting::kReal) {
        setting(gguf) = config_.get<float>(hugging_face);
      } else if (kind == GgufSetting::kSize || config_.has(hugging_face)) {
        setting(gguf) = config_.get<int>(hugging_face);
        if (setting(gguf) <= 0) config_.refuse(hugging_face, "must be positive");
      }
    }
  }

  void write_llama() {
    require(config_, "hidden_act", {"silu"});
    require(config_, "use_sliding_window", {false});
    head_dim_ = config_.get<int>("head_dim",
                                 config_.get<int>("hidden_size") / config_.get<int>("num_attention_heads"));
    for (const char* width : {"attention.key_length", "attention.value_length", "rope.dimension_count"})
      setting(width) = head_dim_;
    if (config_.get<std::string>("model_type") == "mistral" && !config_.is_null("sliding_window"))
      setting("attention.sliding_window") = config_.get<int>("sliding_window", 4096);

    const Config rope = config_.get<Config>("rope_scaling", config_.get<Config>("rope_parameters", {}));
    setting("rope.freq_base") = rope.get<float>("rope_theta", config_.get<float>("rope_theta", 10000));
    const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
    require(rope, type_key, {"default", "linear", "yarn", "llama3"});
    const auto type = rope.get<std::string>(type_key, "default");
    if (type != "linear" && type != "yarn") return;
    for (const char* key : {"mscale", "mscale_all_dim"}) require(rope, key, {});
    setting("rope.scaling.type") = type;
    for (const auto& [gguf, hugging_face] : kGgufRopeKeys) {
      if (!rope.has(hugging_face)) continue;
      const bool real = hugging_face != "truncate" && hugging_face != "original_max_position_embeddings";
      setting(gguf) = real                         ? Json(rope.get<float>(hugging_face))
                      : hugging_face == "truncate" ? Json(rope.get<bool>(hugging_face))
                                                   : Json(rope.get<int>(hugging_face));
    }
  }

  void write_gpt2() {
    require(config_, "activation_function", {"gelu_new", "gelu_pytorch_tanh"});
    require(config_, "scale_attn_weights", {true});
    require(config_, "scale_attn_by_inverse_layer_idx", {false});
    setting("feed_forward_length") = config_.get<int64_t>("n_inner", 4 * config_.get<int64_t>("n_embd"));
  }

  void write_bert() {
    require(config_, "hidden_act", {"gelu"});
    require(config_, "position_embedding_type", {"absolute"});
    require(config_, "is_decoder", {false});
    setting("attention.causal") = false;
    metadata_["tokenizer.ggml.token_type_count"] = config_.get<int>("type_vocab_size", 2);
  }

  void write_t5() {
    require(config_, "feed_forward_proj", {"relu", "gated-gelu"});
    require(config_, "relative_attention_max_distance", {128});
    const bool gated = config_.get<std::string>("feed_forward_proj", "relu") != "relu";
    require(config_, config_.has("scale_decoder_outputs") ? "scale_decoder_outputs" : "tie_word_embeddings",
            {!gated});
    setting("context_length") = config_.get<int>("n_positions", 512);
    setting("attention.value_length") = config_.get<int>("d_kv");
    setting("decoder_start_token_id") = config_.get<int>("decoder_start_token_id", 0);
  }

  Tensors write_tensors(const std::optional<Recipe>& recipe, std::optional<Format> format) {
    const Tensors kept = without_tied_copies(checkpoint_);
    Tensors tensors;
    for (auto [name, tensor] : kept) {
      std::string modern = name;
      if (name.ends_with(".gamma") || name.ends_with(".beta"))
        modern = name.substr(0, name.rfind('.')) + (name.ends_with(".gamma") ? ".weight" : ".bias");
      const auto renamed = name_for_gguf(family_, modern);
      if (!renamed && is_left_out(name)) continue;
      if (!renamed)
        fail(ErrorKind::kUnsupported, "{}: GGUF has no place for tensor {}", checkpoint_.name, name);

      const auto layout = renamed->entry->layout;
      const bool matrix = tensor.shape.size() == 2 && layout != GgufTensorName::kTable;
      if (layout == GgufTensorName::kTransposed && matrix) tensor = transpose(tensor);
      if (layout == GgufTensorName::kRotated && family_.interleaved_rope)
        tensor = reorder_for_rope(tensor, head_dim_, RopeOrder::kInterleaved);
      WeightRole role{renamed->entry->role, renamed->layer, setting("block_count")};
      if (role.kind == WeightRole::kEmbedding && family_.architecture != "bert" &&
          !kept.contains("lm_head.weight"))
        role.kind = WeightRole::kHead;
      if (matrix && recipe) tensor = recipe->apply(tensor, role);
      // llama.cpp's element-wise ops take only F32.
      if (!matrix || (format && !(recipe && info(tensor.format).quantised())))
        tensor = convert(tensor, matrix ? *format : Format::kF32);
      tensors.emplace(renamed->name, tensor);
    }
    if (!tensors.contains("token_embd.weight"))
      fail(ErrorKind::kBadFile, "{} has no embedding table", checkpoint_.name);
    return tensors;
  }

  void write_labels(int64_t count) {
    constexpr int kRanking = 4;
    setting("pooling_type") = kRanking;
    const Config labels = config_.get<Config>("id2label", {});
    for (int64_t i = 0; i < count; ++i)
      setting("classifier.output_labels")
          .push_back(labels.get<std::string>(std::to_string(i), fmt::format("LABEL_{}", i)));
  }

  void write_pooling() {
    const auto modules = checkpoint_.read_config("modules.json");
    for (const Config& module : modules ? modules->as<std::vector<Config>>() : std::vector<Config>()) {
      const auto type = module.get<std::string>("type");
      if (type.ends_with(".Transformer") || type.ends_with(".Normalize")) continue;
      const auto pooling = checkpoint_.read_config(module.get<std::string>("path") + "/config.json");
      if (!type.ends_with(".Pooling") || !pooling) require(module, "type", {});
      // Older files have a flag for each mode, such as pooling_mode_cls_token.
      auto modes = pooling->get<std::vector<std::string>>("pooling_mode", {});
      for (const std::string& key : pooling->keys())
        if (key.starts_with("pooling_mode_") && pooling->get<bool>(key))
          modes.push_back(key.substr(13, key.rfind("_token") - 13));
      const auto mode = std::ranges::find(kGgufPoolings, modes.size() == 1 ? modes[0] : "");
      if (mode == kGgufPoolings.end())
        pooling->refuse("", "has a pooling that GGUF cannot record", ErrorKind::kUnsupported);
      setting("pooling_type") = mode - kGgufPoolings.begin() + 1;
    }
  }

  void write_text_settings(const Tensors& tensors) {
    const Config generation = checkpoint_.generation.value_or(Config());
    if (generation.get<bool>("do_sample", false)) metadata_["general.sampling.temp"] = 1.0;
    for (const auto& [gguf, hugging_face] : kGgufSamplingKeys)
      if (generation.has(hugging_face) &&
          (generation.get<bool>("do_sample", false) || hugging_face == "repetition_penalty"))
        metadata_[gguf] = hugging_face == "top_k" ? Json(generation.get<int>(hugging_face))
                                                  : Json(generation.get<float>(hugging_face));

    const int64_t size = tensors.at("token_embd.weight").rows();
    setting("vocab_size") = size;
    metadata_["tokenizer.ggml.model"] = "no_vocab";
    if (!checkpoint_.vocabulary) return;
    // llama.cpp wants a token for each row of the table, which models often pad.
    GgufVocabulary vocabulary = *checkpoint_.vocabulary;
    if (std::ssize(vocabulary.tokens) > size)
      fail(ErrorKind::kBadFile, "{} has {} tokens, but embeds only {}", checkpoint_.name,
           vocabulary.tokens.size(), size);
    while (std::ssize(vocabulary.tokens) < size)
      vocabulary.tokens.push_back(fmt::format("[PAD{}]", vocabulary.tokens.size()));
    vocabulary.types.resize(size, GgufVocabulary::Type::kUnused);
    if (!vocabulary.scores.empty()) vocabulary.scores.resize(size, -1e4F);
    for (const int id : generation.get<std::vector<int>>("eos_token_id", {}))
      for (auto* slot : {&vocabulary.eos, &vocabulary.end_of_turn, &vocabulary.end_of_message})
        if (id >= 0 && id < size && slot->value_or(id) == id) {
          *slot = id;
          break;
        }
    write_gguf_vocabulary(vocabulary, metadata_);
  }

  const Checkpoint& checkpoint_;
  const Config& config_;
  const GgufFamily& family_;
  Json metadata_;
  int head_dim_ = 0;
};

}  // namespace

GgufFile to_gguf(const Checkpoint& checkpoint, const std::optional<Recipe>& recipe,
                 std::optional<Format> format) {
  const auto type = checkpoint.config.get<std::string>("model_type");
  const GgufFamily* family = find_gguf_family(type == "mistral" ? "llama" : type);
  if (!family)
    fail(ErrorKind::kUnsupported, "{} is a {} model, which can be exported only to a folder", checkpoint.name,
         type);
  return Exporter(checkpoint, *family).run(recipe, format);
}

}  // namespace plancha
