#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/gguf_families.h"
#include "checkpoint/gguf_model.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

using Json = nlohmann::json;

// Many files name only one of their model's end tokens.
constexpr std::array<std::string_view, 5> kEndTokens = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>",
                                                        "<|eot_id|>", "<|eom_id|>"};

Json read_generation(const Config& metadata, const GgufVocabulary* vocabulary) {
  Json generation = Json::object();
  for (const auto& [gguf, hugging_face] : kGgufSamplingKeys)
    if (const auto value = metadata.find(gguf)) generation[hugging_face] = value->json();
  if (generation.contains("temperature")) generation["do_sample"] = true;
  if (!vocabulary) return generation;

  std::vector<int32_t> ends;
  const auto add_end = [&](std::optional<int32_t> id) {
    if (id && std::ranges::count(ends, *id) == 0) ends.push_back(*id);
  };
  for (const auto& id : {vocabulary->eos, vocabulary->end_of_turn, vocabulary->end_of_message}) add_end(id);
  for (const std::string_view text : kEndTokens) {
    const auto id = std::ranges::find(vocabulary->tokens, text) - vocabulary->tokens.begin();
    if (id < std::ssize(vocabulary->tokens) && vocabulary->types[id] == GgufVocabulary::Type::kControl)
      add_end(id);
  }
  if (!ends.empty()) generation["eos_token_id"] = ends;
  if (vocabulary->bos) generation["bos_token_id"] = *vocabulary->bos;
  if (vocabulary->padding) generation["pad_token_id"] = *vocabulary->padding;
  return generation;
}

// Builds a checkpoint's config and tensors. What the metadata does not say is read from the tensors.
class Importer {
 public:
  Importer(const GgufFile& file, const GgufFamily& family, Checkpoint& checkpoint)
      : file_(file), metadata_(file.metadata), family_(family), checkpoint_(checkpoint) {}

  void run() {
    read_settings();
    if (family_.architecture == "bert") {
      read_bert();
    } else if (family_.architecture == "t5") {
      read_t5();
    } else if (family_.architecture != "gpt2") {
      read_llama();
    }
    try {
      for (const auto& [name, tensor] : file_.tensors) add_tensor(tensor);
    } catch (const Error& error) {
      fail(error.kind(), "{}: {}", metadata_.file(), error.what());
    }
    read_head();
    checkpoint_.config = Config(std::move(config_), metadata_.file());
  }

 private:
  std::string key(std::string_view name) const { return formatted("{}.{}", family_.architecture, name); }
  bool has(std::string_view tensor) const { return file_.tensors.contains(tensor); }

  void read_settings() {
    if (!has("token_embd.weight")) metadata_.refuse("tensor token_embd.weight", "is missing");
    const int64_t vocabulary_size = file_.tensors.at("token_embd.weight").rows();
    if (checkpoint_.vocabulary && std::ssize(checkpoint_.vocabulary->tokens) > vocabulary_size)
      metadata_.refuse("tokenizer.ggml.tokens", formatted("has more than the {} embedded", vocabulary_size));
    if (metadata_.get<int>(key("expert_count"), 0) > 0)
      metadata_.refuse(key("expert_count"), "is set: mixtures of experts are not supported",
                       ErrorKind::kUnsupported);
    config_ = {{"model_type", family_.architecture},
               {"architectures", {family_.model_class}},
               {"vocab_size", vocabulary_size},
               {"tie_word_embeddings", !has("output.weight")}};
    for (const char* id : {"bos_token_id", "eos_token_id", "pad_token_id"})
      config_[id] = checkpoint_.generation->json().value(id, Json());
    for (const auto& [gguf, hugging_face, kind] : family_.settings) {
      if (kind == GgufSetting::kReal) {
        config_[hugging_face] = metadata_.get<float>(key(gguf));
      } else if (kind == GgufSetting::kSize || metadata_.has(key(gguf))) {
        if (metadata_.get<int>(key(gguf)) <= 0) metadata_.refuse(key(gguf), "must be positive");
        config_[hugging_face] = metadata_.get<int>(key(gguf));
      }
    }
  }

  void read_llama() {
    const int heads = config_["num_attention_heads"];
    const int head_dim = config_.value("head_dim", config_["hidden_size"].get<int>() / heads);
    config_["head_dim"] = head_dim;
    config_.emplace("num_key_value_heads", heads);
    for (const char* width : {"attention.value_length", "rope.dimension_count"})
      if (metadata_.get<int>(key(width), head_dim) != head_dim)
        metadata_.refuse(key(width), formatted("differs from the heads' width, {}", head_dim),
                         ErrorKind::kUnsupported);
    if (!metadata_.get<bool>(key("attention.causal"), true))
      metadata_.refuse(key("attention.causal"), "is false, which is not supported", ErrorKind::kUnsupported);
    if (family_.architecture != "qwen2" && has("blk.0.attn_q.bias")) config_["attention_bias"] = true;
    if (has("blk.0.ffn_up.bias")) config_["mlp_bias"] = true;
    if (const int window = metadata_.get<int>("llama.attention.sliding_window", 0); window > 0)
      config_.update(
          {{"model_type", "mistral"}, {"architectures", {"MistralForCausalLM"}}, {"sliding_window", window}});

    config_["rope_theta"] = metadata_.get<float>(key("rope.freq_base"), 10000);
    Json scaling = Json::object();
    if (const auto factor = metadata_.find<float>(key("rope.scale_linear"))) scaling["factor"] = *factor;
    for (const auto& [gguf, hugging_face] : kGgufRopeKeys)
      if (const auto value = metadata_.find(key(gguf))) scaling[hugging_face] = value->json();
    scaling["rope_type"] = metadata_.get<std::string>(key("rope.scaling.type"), "linear");
    if (scaling["rope_type"] != "none" && scaling.value("factor", Json(0)) != 0)
      config_["rope_scaling"] = scaling;
  }

  void read_bert() {
    if (has("token_types.weight")) {
      config_["type_vocab_size"] = file_.tensors.at("token_types.weight").rows();
      return;
    }
    // DistilBERT has no token types, and a ReLU in its classifier that the file does not record.
    if (has("cls.weight"))
      metadata_.refuse("DistilBERT's classifier", "is not supported in GGUF", ErrorKind::kUnsupported);
    const int64_t width = file_.tensors.at("token_embd.weight").columns();
    config_["type_vocab_size"] = 2;
    add_tensor(make_tensor("token_types.weight", {2, width}, std::vector<float>(2 * width)));
  }

  // The file tells T5 from T5 1.1 and Flan-T5 only by the gate.
  void read_t5() {
    const bool gated = has("enc.blk.0.ffn_gate.weight");
    config_.update({{"feed_forward_proj", gated ? "gated-gelu" : "relu"},
                    {"scale_decoder_outputs", !gated},
                    {"is_encoder_decoder", true},
                    {"decoder_start_token_id", metadata_.get<int>(key("decoder_start_token_id"), 0)}});
  }

  void add_tensor(Tensor tensor) {
    auto renamed = name_from_gguf(family_, tensor.name);
    if (!renamed)
      fail(ErrorKind::kUnsupported, "tensor {} has no place in a {} model", tensor.name,
           family_.architecture);
    const bool weight = tensor.name.ends_with(".weight");
    const auto layout = renamed->entry->layout;
    if (layout == GgufTensorName::kTable && weight && tensor.shape.size() == 1) {
      tensor.shape.insert(tensor.shape.begin(), 1);
    } else if (layout == GgufTensorName::kTransposed && weight) {
      tensor = transpose(tensor);
    } else if (layout == GgufTensorName::kRotated && family_.interleaved_rope) {
      tensor = reorder_for_rope(tensor, config_["head_dim"], RopeOrder::kHalves);
    }
    if (const size_t at = renamed->name.find(".wi_1.");
        at != std::string::npos && config_["feed_forward_proj"] == "relu")
      renamed->name.replace(at, 6, ".wi.");
    tensor.name = renamed->name;
    checkpoint_.tensors.emplace(renamed->name, std::move(tensor));
  }

  void read_head() {
    const auto model_class = config_["architectures"][0].get<std::string>();
    const std::string stem =
        model_class.substr(0, std::min(model_class.find("For"), model_class.find("Model")));
    const int pooling = metadata_.get<int>(key("pooling_type"), 0);
    if (has("cls.output.weight")) {
      config_["architectures"][0] = stem + "ForSequenceClassification";
      const int64_t count = file_.tensors.at("cls.output.weight").rows();
      const auto labels = metadata_.get<std::vector<std::string>>(key("classifier.output_labels"), {});
      if (labels.empty()) config_["num_labels"] = count;
      for (size_t i = 0; i < labels.size(); ++i) config_["id2label"][std::to_string(i)] = labels[i];
    } else if (pooling >= 1 && pooling <= std::ssize(kGgufPoolings)) {
      config_["architectures"][0] = stem + "Model";
      // The file does not say whether to normalise. llama.cpp does.
      checkpoint_.implied_files = {
          {"modules.json", R"([{"path": "", "type": "sentence_transformers.models.Transformer"},
                               {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
                               {"path": "2_Normalize", "type": "sentence_transformers.models.Normalize"}])"},
          {"1_Pooling/config.json", Json{{"pooling_mode", kGgufPoolings[pooling - 1]}}.dump()}};
    }
  }

  const GgufFile& file_;
  const Config& metadata_;
  const GgufFamily& family_;
  Checkpoint& checkpoint_;
  Json config_;
};

}  // namespace

Checkpoint from_gguf(const GgufFile& file, bool need_weights) {
  const Config& metadata = file.metadata;
  const auto architecture = metadata.get<std::string>("general.architecture");
  const GgufFamily* family = find_gguf_family(architecture);
  if (!family && need_weights)
    fail(ErrorKind::kUnsupported, "{}: architecture '{}' is not supported", metadata.file(), architecture);
  Checkpoint checkpoint{metadata.file(), Config({{"model_type", architecture}}, metadata.file())};
  checkpoint.vocabulary = read_gguf_vocabulary(metadata);
  checkpoint.generation = Config(read_generation(metadata, checkpoint.vocabulary.get()), metadata.file());
  if (need_weights || (family && !file.tensors.empty())) Importer(file, *family, checkpoint).run();
  return checkpoint;
}

}  // namespace plancha
