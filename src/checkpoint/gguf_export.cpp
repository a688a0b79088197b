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

// llama.cpp refuses a value of the wrong type, and JSON may write 8.0 as 8.
Json typed(const Config& config, std::string_view key) {
  if (key == "truncate") return config.get<bool>(key);
  if (key == "top_k" || key == "original_max_position_embeddings") return config.get<int>(key);
  return config.get<float>(key);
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

// GGUF stores RoBERTa as BERT, without the rows of its position table that precede the first position.
Checkpoint roberta_as_bert(Checkpoint checkpoint) {
  const int unused = checkpoint.config.get<int>("pad_token_id", 1) + 1;
  const int positions = checkpoint.config.get<int>("max_position_embeddings") - unused;
  Json config = checkpoint.config.json();
  config.update({{"model_type", "bert"}, {"max_position_embeddings", positions}});
  checkpoint.config = Config(std::move(config), checkpoint.config.file());
  for (const auto& [stored_name, tensor] : std::exchange(checkpoint.tensors, {})) {
    std::string name = stored_name;
    for (const auto& [from, to] : {KeyPair("roberta.", ""),
                                   {"classifier.dense.", "pooler.dense."},
                                   {"classifier.out_proj.", "classifier."},
                                   {"lm_head.", "cls."}})
      if (name.starts_with(from)) name.replace(0, from.size(), to);
    const bool is_positions = name == "embeddings.position_embeddings.weight";
    checkpoint.tensors.emplace(name, is_positions ? slice_rows(tensor, unused, positions) : tensor);
  }
  return checkpoint;
}

// Writes a checkpoint's settings and tensors, and refuses any setting that the file would silently lose.
class Exporter {
 public:
  Exporter(const Checkpoint& checkpoint, const GgufFamily& family, const GgufOptions& options)
      : checkpoint_(checkpoint), config_(checkpoint.config), family_(family), options_(options) {}

  GgufFile run() {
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
    write_head();
    write_tensors();
    write_sampling();
    write_vocabulary();
    metadata_["general.file_type"] = file_type(tensors_, options_.recipe);
    return {Config(std::move(metadata_), checkpoint_.name), std::move(tensors_)};
  }

 private:
  Json& setting(std::string_view name) { return metadata_[formatted("{}.{}", family_.architecture, name)]; }

  static void require(const Config& config, std::string_view key, std::initializer_list<Json> values,
                      const char* what = "which") {
    if (const auto value = config.find(key); value && std::ranges::count(values, value->json()) == 0)
      config.refuse(key, formatted("is {:.40}, {} GGUF cannot record", value->dump(), what),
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
    if (type == "llama3") {
      require(config_, "model_type", {"llama", "mistral"}, "whose llama3 RoPE");
      tensors_["rope_freqs.weight"] =
          make_tensor("rope_freqs.weight", {head_dim_ / 2}, options_.rope_divisors);
    }
    if (type != "linear" && type != "yarn") return;
    for (const char* key : {"mscale", "mscale_all_dim"}) require(rope, key, {});
    setting("rope.scaling.type") = type;
    for (const auto& [gguf, hugging_face] : kGgufRopeKeys)
      if (rope.has(hugging_face)) setting(gguf) = typed(rope, hugging_face);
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

  void write_tensors() {
    const Tensors kept = without_tied_copies(checkpoint_);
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
      if (matrix && options_.recipe) tensor = options_.recipe->apply(tensor, role);
      Format format = options_.format.value_or(tensor.format);
      if (options_.recipe && info(tensor.format).quantised()) format = tensor.format;
      tensors_.emplace(renamed->name, convert(tensor, matrix ? format : Format::kF32));  // as llama.cpp needs
    }
    if (!tensors_.contains("token_embd.weight"))
      fail(ErrorKind::kBadFile, "{} has no embedding table", checkpoint_.name);
  }

  void write_head() {
    constexpr int kRanking = 4;
    if (!options_.labels.empty()) {
      require(config_, "model_type", {"bert", "qwen3"}, "whose classifier");
      setting("classifier.output_labels") = options_.labels;
      setting("pooling_type") = kRanking;
    } else if (!options_.pooling.empty()) {
      setting("pooling_type") =
          std::ranges::find(kGgufPoolings, options_.pooling) - kGgufPoolings.begin() + 1;
    }
  }

  void write_sampling() {
    if (generation_.get<bool>("do_sample", false)) metadata_["general.sampling.temp"] = 1.0;
    for (const auto& [gguf, hugging_face] : kGgufSamplingKeys)
      if (generation_.has(hugging_face) &&
          (generation_.get<bool>("do_sample", false) || hugging_face == "repetition_penalty"))
        metadata_[gguf] = typed(generation_, hugging_face);
  }

  void write_vocabulary() {
    const int64_t size = tensors_.at("token_embd.weight").rows();
    setting("vocab_size") = size;
    metadata_["tokenizer.ggml.model"] = "no_vocab";
    if (!checkpoint_.vocabulary) return;
    // llama.cpp wants a token for each row of the table, which models often pad.
    GgufVocabulary vocabulary = *checkpoint_.vocabulary;
    if (std::ssize(vocabulary.tokens) > size)
      fail(ErrorKind::kBadFile, "{} has {} tokens, but embeds only {}", checkpoint_.name,
           vocabulary.tokens.size(), size);
    while (std::ssize(vocabulary.tokens) < size)
      vocabulary.tokens.push_back(formatted("[PAD{}]", vocabulary.tokens.size()));
    vocabulary.types.resize(size, GgufVocabulary::Type::kUnused);
    if (!vocabulary.scores.empty()) vocabulary.scores.resize(size, -1e4F);
    for (const int id : generation_.get<std::vector<int>>("eos_token_id", {}))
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
  const GgufOptions& options_;
  const Config generation_ = checkpoint_.generation.value_or(Config());
  Json metadata_;
  Tensors tensors_;
  int head_dim_ = 0;
};

}  // namespace

GgufFile to_gguf(const Checkpoint& checkpoint, const GgufOptions& options) {
  const auto type = checkpoint.config.get<std::string>("model_type");
  if (type == "roberta" || type == "xlm-roberta") return to_gguf(roberta_as_bert(checkpoint), options);
  const GgufFamily* family = find_gguf_family(type == "mistral" ? "llama" : type);
  if (!family)
    fail(ErrorKind::kUnsupported, "{} is a {} model, which can be exported only to a folder", checkpoint.name,
         type);
  return Exporter(checkpoint, *family, options).run();
}

}  // namespace plancha
