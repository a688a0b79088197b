#include "checkpoint/grilly.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace plancha {
namespace {

using Json = nlohmann::json;

constexpr int kMaxLayers = 4096;

struct Family {
  /// Hugging Face's key for each of `architecture` that has another name there, or "" if it has none.
  std::map<std::string, std::string> keys;
  Json defaults;
  std::string embedding, layer, final_norm, head;
};

Family find_family(const std::string& type) {
  const Json classic = {
      {"norm_type", "layernorm"}, {"activation", "gelu"}, {"has_bias", true}, {"tie_word_embeddings", true}};
  const auto without_rope = [](Family family) {
    family.keys.insert({{"rope_theta", ""}, {"num_key_value_heads", ""}});
    return family;
  };
  if (type == "bert" || type == "roberta" || type == "xlm-roberta" || type == "electra" || type == "mpnet") {
    const std::string prefix = type == "xlm-roberta" ? "roberta" : type;
    return without_rope({{{"norm_eps", "layer_norm_eps"}, {"activation", "hidden_act"}},
                         classic,
                         prefix + ".embeddings",
                         prefix + ".encoder.layer."});
  }
  if (type == "distilbert")
    return without_rope({{{"hidden_size", "dim"},
                          {"num_hidden_layers", "n_layers"},
                          {"num_attention_heads", "n_heads"},
                          {"intermediate_size", "hidden_dim"},
                          {"norm_eps", ""}},
                         classic,
                         "distilbert.embeddings",
                         "distilbert.transformer.layer."});
  if (type == "modernbert")
    return without_rope({{{"activation", "hidden_activation"}},
                         {{"norm_type", "layernorm"}, {"activation", "gelu"}, {"tie_word_embeddings", true}},
                         "model.embeddings",
                         "model.layers.",
                         "model.final_norm"});
  if (type == "nomic_bert")
    return Family{{{"hidden_size", "n_embd"},
                   {"num_hidden_layers", "n_layer"},
                   {"num_attention_heads", "n_head"},
                   {"num_key_value_heads", ""},
                   {"intermediate_size", "n_inner"},
                   {"max_position_embeddings", "max_trained_positions"},
                   {"norm_eps", "layer_norm_epsilon"},
                   {"activation", ""},
                   {"rope_theta", "rotary_emb_base"}},
                  {{"norm_type", "layernorm"},
                   {"norm_eps", 1e-12},
                   {"max_position_embeddings", 2048},
                   {"rope_theta", 1000.0},
                   {"tie_word_embeddings", true}},
                  "embeddings",
                  "encoder.layers."};
  if (type == "gpt2")
    return without_rope({{{"hidden_size", "n_embd"},
                          {"num_hidden_layers", "n_layer"},
                          {"num_attention_heads", "n_head"},
                          {"intermediate_size", "n_inner"},
                          {"max_position_embeddings", "n_positions"},
                          {"norm_eps", "layer_norm_epsilon"},
                          {"activation", "activation_function"}},
                         classic,
                         "wte.weight",
                         "h.",
                         "ln_f"});
  if (type == "t5")
    return without_rope({{{"hidden_size", "d_model"},
                          {"num_hidden_layers", "num_layers"},
                          {"num_attention_heads", "num_heads"},
                          {"intermediate_size", "d_ff"},
                          {"norm_eps", "layer_norm_epsilon"},
                          {"max_position_embeddings", ""},
                          {"activation", ""}},
                         {{"activation", "relu"}, {"tie_word_embeddings", true}},
                         "shared.weight",
                         "encoder.block.",
                         "encoder.final_layer_norm.weight",
                         "lm_head.weight"});
  return {{{"norm_eps", "rms_norm_eps"}, {"activation", "hidden_act"}},
          Json::object(),
          "model.embed_tokens.weight",
          "model.layers.",
          "model.norm.weight",
          "lm_head.weight"};
}

std::string hugging_face_key(const Family& family, const std::string& key) {
  if (key == "norm_type" || key == "has_bias") return "";
  return family.keys.contains(key) ? family.keys.at(key) : key;
}

Json default_architecture() {
  return {{"hidden_size", 4096},
          {"num_hidden_layers", 32},
          {"num_attention_heads", 32},
          {"num_key_value_heads", nullptr},
          {"intermediate_size", 11008},
          {"vocab_size", 32000},
          {"max_position_embeddings", 4096},
          {"norm_eps", 1e-5},
          {"norm_type", "rmsnorm"},
          {"activation", "silu"},
          {"has_bias", false},
          {"rope_theta", 10000.0},
          {"tie_word_embeddings", false}};
}

Json object_at(const Config& config, const char* key) {
  const Config value = config.get<Config>(key, {});
  if (!value.is_object()) value.refuse("", "must be a JSON object");
  return value.json();
}

Json read_architecture(const Config& grilly) {
  Json architecture = default_architecture();
  architecture.update(object_at(grilly, "architecture"));
  if (architecture["num_key_value_heads"].is_null())
    architecture["num_key_value_heads"] = architecture["num_attention_heads"];
  return architecture;
}

}  // namespace

Config to_grilly(const Config& config) {
  const auto type = config.get<std::string>("model_type", "llama");
  const Family family = find_family(type);
  Json architecture = default_architecture(), extra = config.json();
  architecture.update(family.defaults);
  extra.erase("model_type");
  const auto text = config.get<Config>("text_config", {});  // of a model with vision or audio towers
  for (const auto& [key, value] : architecture.items()) {
    for (const std::string& name : {key, hugging_face_key(family, key)}) {
      for (const Config& place : {text, config})
        if (place.has(name)) value = place.json()[name];
      extra.erase(name);
    }
  }
  if (const auto theta = config.get<Config>("rope_parameters", {}).find<double>("rope_theta"))
    architecture["rope_theta"] = *theta;
  if (type == "gpt2" && !config.has("n_inner") && !config.has("intermediate_size"))
    architecture["intermediate_size"] =
        4 * int64_t(Config(architecture, config.file()).get<int>("hidden_size"));

  Json grilly = {{"model_type", type},
                 {"architecture", architecture},
                 {"backend", "vulkan"},
                 {"optimum_grilly_version", PLANCHA_VERSION},
                 {"extra", extra}};
  grilly["architecture"] = read_architecture({grilly, config.file()});
  grilly["layer_map"] = grilly_layer_map({grilly, config.file()}).json();
  return {std::move(grilly), config.file()};
}

Config from_grilly(const Config& grilly, const Config& stub) {
  const auto type = grilly.get<std::string>("model_type", "llama");
  const Family family = find_family(type);
  const Json architecture = read_architecture(grilly);
  Json config = object_at(grilly, "extra");
  config["model_type"] = type;
  for (const auto& [key, value] : architecture.items())
    if (const std::string name = hugging_face_key(family, key); !name.empty()) config.emplace(name, value);
  for (const std::string& key : stub.keys()) config.emplace(key, stub.json()[key]);
  if (config.contains("rope_parameters") && config["rope_parameters"].contains("rope_theta"))
    config.erase("rope_theta");
  return {std::move(config), grilly.file()};
}

bool is_stub(const Config& config) {
  const Family family = find_family(config.get<std::string>("model_type", "llama"));
  const auto states = [&](const std::string& key) {
    return config.has(key) || config.has(hugging_face_key(family, key));
  };
  return !config.has("text_config") &&
         !std::ranges::all_of(std::array{"hidden_size", "num_hidden_layers", "num_attention_heads"}, states);
}

Config grilly_layer_map(const Config& grilly) {
  const Family family = find_family(grilly.get<std::string>("model_type", "llama"));
  Json architecture = read_architecture(grilly), layers = Json::array();
  const auto add = [&](const std::string& name, const std::string& pattern, const Json& op,
                       const Json& params) {
    if (!pattern.empty())
      layers.push_back({{"name", name}, {"hf_pattern", pattern}, {"grilly_op", op}, {"params", params}});
  };
  const Json hidden = architecture["hidden_size"], vocabulary = architecture["vocab_size"];
  Json block;
  for (const char* key : {"hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size",
                          "norm_type", "norm_eps", "activation", "has_bias"})
    block[key] = architecture[key];
  const int count = Config(architecture, grilly.file()).get<int>("num_hidden_layers");
  if (count > kMaxLayers) grilly.refuse("num_hidden_layers", formatted("is over {}", kMaxLayers));

  add("embedding", family.embedding, "embedding", {{"vocab_size", vocabulary}, {"hidden_size", hidden}});
  for (int i = 0; i < count; ++i)
    add(formatted("layer.{}", i), family.layer + std::to_string(i), "transformer_block", block);
  add("final_norm", family.final_norm, block["norm_type"],
      {{"hidden_size", hidden}, {"eps", block["norm_eps"]}});
  add("lm_head", family.head, "linear",
      {{"in_features", hidden}, {"out_features", vocabulary}, {"bias", block["has_bias"]}});
  return {std::move(layers), grilly.file()};
}

}  // namespace plancha
