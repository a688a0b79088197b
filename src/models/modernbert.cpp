// ModernBERT: norms come before each block, the MLP is gated, and most layers see only a window on each side.
#include <algorithm>

#include "checkpoint/views.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

RopeOptions modernbert_rope(const Config& config, bool sliding) {
  const bool own = sliding && !config.is_null("local_rope_theta");  // null meant the same as the full layers'
  return {.layer_type = sliding ? "sliding_attention" : "full_attention",
          .theta_key = own ? "local_rope_theta" : "global_rope_theta",
          .theta = own ? 1e4 : 16e4};
}

// How far a token sees each way. transformers takes sliding_window as half of local_attention.
int modernbert_radius(const Config& config) {
  const int radius = config.get<int>("sliding_window", config.get<int>("local_attention") / 2);
  if (radius < 1 || radius > 1 << 21) config.refuse("local_attention", "must be from 2 to 4194304");
  return radius;
}

std::vector<bool> modernbert_windows(const Config& config) {
  const int period = size_in(config, "global_attn_every_n_layers", 3);
  return layers_of_kind(config, config.get<int>("num_hidden_layers"), "sliding_attention",
                        [&](int layer) { return layer % period != 0; });
}

Value modernbert_norm(const Blueprint& blueprint, const Scope& module, Value in) {
  Norm norm{.in = in,
            .weight = module.weight("weight", {module.width(in)}),
            .epsilon = blueprint.epsilon("norm_eps", 1e-5F),
            .centred = true};
  if (blueprint.config.get<bool>("norm_bias", false)) norm.bias = module.weight("bias", {module.width(in)});
  return module.norm(norm);
}

// Wi holds the gate's rows above those that it multiplies.
Value modernbert_mlp(Blueprint& blueprint, const Scope& layer, Value x, const AnyActivation& activation) {
  const int hidden = layer.width(x), width = blueprint.size("intermediate_size");
  const bool bias = blueprint.config.get<bool>("mlp_bias", false);
  const auto half = [&](int first) {
    return Projection{"mlp.Wi", 2 * width, kOther,
                      [=](const Tensor& both) { return slice_rows(both, first, width); }};
  };
  const Value y = layer.linear({half(0), half(width)}, modernbert_norm(blueprint, layer / "mlp_norm", x),
                               {.bias = bias, .activation = activation, .gated = true});
  return layer.linear({{"mlp.Wo", hidden, WeightRole::kDown}}, y, {.bias = bias, .residual = x});
}

void modernbert_head(Blueprint& blueprint, const Vocabulary& tokens, const AnyActivation& activation) {
  const Config& config = blueprint.config;
  Network& network = blueprint.network;
  const Scope root = blueprint.builder.root();
  Stack& stack = *network.encoder;
  pooling_head(blueprint, stack);
  if (network.task == Task::kFeatureExtraction) return;
  Value x = root.linear({{"head.dense", network.hidden_size, {}}}, *stack.selected,
                        {.bias = config.get<bool>("classifier_bias", false), .activation = activation});
  x = modernbert_norm(blueprint, root / "head.norm", x);
  if (network.task == Task::kMaskedLM) {
    Linear::Segment decoder{*tokens.head};
    if (config.get<bool>("decoder_bias", true))
      decoder.bias = root.weight("decoder.bias", {network.vocab_size});
    stack.head = root.linear(decoder, x);
  } else if (network.task == Task::kQuestionAnswering) {
    stack.head = root.linear({{"classifier", 2, {}}}, x, {.bias = true});
  } else {
    stack.head = label_head(blueprint, root, "classifier", x, true);
  }
}

void write_modernbert(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  Network& network = blueprint.network;
  if (network.generates()) blueprint.refuse_task();
  blueprint.read_sizes();
  const int hidden = network.hidden_size, heads = network.heads,
            head_dim = blueprint.even_head_dim("num_attention_heads");
  const AnyActivation activation = blueprint.activation("hidden_activation", "gelu"),
                      head_activation = blueprint.activation("classifier_activation", "gelu");
  const bool bias = config.get<bool>("attention_bias", false);
  const auto pooling = config.get<std::string>("classifier_pooling", "cls");
  blueprint.refuse_if(pooling != "cls" && pooling != "mean", "classifier_pooling");
  if (pooling == "mean") network.classifier_pooling = SentencePooling::kMean;
  const std::vector<bool> slides = modernbert_windows(config);
  for (const bool sliding : {false, true})
    network.ropes.emplace_back(config, head_dim, blueprint.size("max_position_embeddings"),
                               modernbert_rope(config, sliding));
  network.context = network.ropes[0].context();

  const Scope model = blueprint.builder.base("model");
  blueprint.builder.allow_unused({"head.", "decoder."});
  const int cache_layer = blueprint.builder.add_cache_layer({heads, head_dim});
  Stack& stack = network.encoder.emplace(Stack{blueprint.builder.begin_plan()});
  const Vocabulary tokens =
      vocabulary(blueprint, model / "embeddings.tok_embeddings", blueprint.builder.root() / "decoder",
                 config.get<bool>("tie_word_embeddings", true));
  Value x = modernbert_norm(blueprint, model / "embeddings.norm", model.embed(tokens.table));
  for (const Scope& layer : model.layers("layers", network.layers)) {
    stack.hidden_states.push_back(x);
    const bool sliding = slides[layer.layer()];
    Value y = layer.layer() == 0 ? x : modernbert_norm(blueprint, layer / "attn_norm", x);
    y = layer.linear({{"attn.Wqkv", 3 * hidden}}, y, {.bias = bias});
    y = layer.attention(y, {.heads = heads,
                            .cache_layer = cache_layer,
                            .mask = Mask::kBidirectional,
                            .rotary = sliding ? 1 : 0,
                            .radius = sliding ? modernbert_radius(config) : 0});
    x = layer.linear({{"attn.Wo", hidden}}, y, {.bias = bias, .residual = x});
    x = modernbert_mlp(blueprint, layer, x, activation);
  }
  stack.hidden_states.push_back(modernbert_norm(blueprint, model / "final_norm", x));
  modernbert_head(blueprint, tokens, head_activation);
}

constexpr std::array<KeyPair, 2> kModernBertActivations = {
    {{"hidden_activation", "hidden_activation"}, {"classifier.activation", "classifier_activation"}}};
constexpr int kMeanClassifier = 1, kFirstClassifier = 2;  // llama.cpp's pooling types

void read_modernbert_settings(GgufImport& file) {
  Json& config = file.config;
  file.expect("attention.causal", false);
  file.expect("rope.scaling.type", "none");
  config["norm_eps"] = file.get<float>("attention.layer_norm_epsilon",
                                       file.get<float>("attention.layer_norm_rms_epsilon", 1e-5F));
  config["global_rope_theta"] = file.get<float>("rope.freq_base", 1e4);
  config["local_rope_theta"] = file.get<float>("rope.freq_base_swa", 1e4);
  config["local_attention"] = file.get<int>("attention.sliding_window", 0);
  const auto pattern = file.find("attention.sliding_window_pattern");
  if (config["local_attention"] == 0) {
    config["global_attn_every_n_layers"] = 1;
  } else if (pattern && pattern->json().is_array()) {
    for (const bool slides : file.by_layer<bool>("attention.sliding_window_pattern"))
      config["layer_types"].push_back(slides ? "sliding_attention" : "full_attention");
  } else if (pattern) {
    config["global_attn_every_n_layers"] = pattern->as<int>();
  }
  for (const auto& [gguf, hugging_face] : kModernBertActivations)
    config[hugging_face] = file.get<std::string>(gguf, "gelu");
  const int pooling = file.get<int>("classifier.pooling_type", kMeanClassifier);
  if (pooling != kMeanClassifier) file.expect("classifier.pooling_type", kFirstClassifier);
  config["classifier_pooling"] = pooling == kMeanClassifier ? "mean" : "cls";
  for (const auto& [tensor, key] : {KeyPair("output_norm.bias", "norm_bias"),
                                    {"blk.0.attn_qkv.bias", "attention_bias"},
                                    {"blk.0.ffn_up.bias", "mlp_bias"},
                                    {"cls.bias", "classifier_bias"}})
    config[key] = file.has(tensor);
}

void write_modernbert_settings(GgufExport& file) {
  const Config& config = file.config;
  file.rename_tensors({{"decoder.", "cls."}});
  if (file.network.labels.empty()) file.rename_tensors({{"head.", "cls."}});
  file.setting("attention.causal") = false;
  file.setting("rope.scaling.type") = "none";
  file.setting("attention.layer_norm_epsilon") = config.get<float>("norm_eps", 1e-5F);
  for (const bool sliding : {false, true}) {
    const Config rope = rope_parameters(config, modernbert_rope(config, sliding));
    file.require(rope, "rope_type", {"default"});
    file.setting(sliding ? "rope.freq_base_swa" : "rope.freq_base") = rope.get<float>("rope_theta");
  }
  const std::vector<bool> slides = modernbert_windows(config);
  if (std::ranges::contains(slides, true)) {
    file.setting("attention.sliding_window") = 2 * modernbert_radius(config);
    file.setting("attention.sliding_window_pattern") = slides;
  }
  for (const auto& [gguf, hugging_face] : kModernBertActivations)
    file.setting(gguf) = config.get<std::string>(hugging_face, "gelu");
  file.setting("classifier.pooling_type") =
      config.get<std::string>("classifier_pooling", "cls") == "mean" ? kMeanClassifier : kFirstClassifier;
}

GgufForm modernbert_gguf() {
  return {.architecture = "modern-bert",
          .model_class = "ModernBertModel",
          .prefix = "model.",
          .settings = usual_settings(),
          .tensors = {{"token_embd", "model.embeddings.tok_embeddings", kEmbedding},
                      {"token_embd_norm", "model.embeddings.norm"},
                      {"blk.#.attn_norm", "model.layers.#.attn_norm"},
                      {"blk.#.attn_qkv", "model.layers.#.attn.Wqkv"},
                      {"blk.#.attn_output", "model.layers.#.attn.Wo"},
                      {"blk.#.ffn_norm", "model.layers.#.mlp_norm"},
                      {"blk.#.ffn_up", "model.layers.#.mlp.Wi"},
                      {"blk.#.ffn_down", "model.layers.#.mlp.Wo", kDown},
                      {"output_norm", "model.final_norm"},
                      {"cls", "head.dense"},
                      {"cls.norm", "head.norm"},
                      {"cls.output", "classifier", kOther, kTable}},
          .read = read_modernbert_settings,
          .write = write_modernbert_settings};
}

}  // namespace

Family modernbert() {
  return {.model_types = {"modernbert"},
          .write = write_modernbert,
          .usual_task = Task::kFeatureExtraction,
          .defaults =
              R"({"vocab_size": 50368, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22,
              "num_attention_heads": 12, "max_position_embeddings": 8192, "local_attention": 128})",
          .gguf = modernbert_gguf()};
}

}  // namespace plancha::models
