// CLIP and SigLIP: an encoder of texts and one of images, whose vectors share a space. A network is one of
// them.
#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "checkpoint/views.h"
#include "models/family.h"

namespace plancha::models {
namespace {

// What the two encoders of both families have in common.
class ClipEncoder {
 public:
  ClipEncoder(Blueprint& blueprint, bool siglip)
      : blueprint_(blueprint),
        network_(blueprint.network),
        siglip_(siglip),
        images_(blueprint.options.image_encoder),
        config_(part_of(blueprint.config, images_ ? "vision_config" : "text_config")),
        root_(blueprint.builder.root()),
        model_(root_ / (images_ ? "vision_model" : "text_model")) {
    if (network_.task != Task::kFeatureExtraction) blueprint.refuse_task();
    const Blueprint part{config_, blueprint.options, Builder("", {}, {})};
    const bool narrow = !siglip && !images_;
    network_.hidden_size = part.size("hidden_size", narrow ? 512 : 768);
    network_.heads = part.size("num_attention_heads", narrow ? 8 : 12);
    network_.layers = part.layer_count("num_hidden_layers", 12);
    intermediate_ = part.size("intermediate_size", narrow ? 2048 : 3072);
    epsilon_ = part.epsilon("layer_norm_eps", siglip ? 1e-6F : 1e-5F);
    const auto name = config_.get<std::string>("hidden_act", siglip ? "gelu_pytorch_tanh" : "quick_gelu");
    if (name != "quick_gelu" || blueprint.options.activation)
      activation_ = part.activation("hidden_act", name);
    attention_ = {.heads = network_.heads,
                  .cache_layer = blueprint.builder.add_cache_layer(
                      {network_.heads, blueprint.even_head_dim("num_attention_heads")}),
                  .mask = narrow ? Mask::kCausal : Mask::kBidirectional};
    network_.has_image_encoder = true;
    network_.encoder.emplace(Stack{blueprint.builder.begin_plan()});
    blueprint.builder.allow_unused({"logit_", images_ ? "text_" : "vision_model.", "visual_projection."});
  }

  void write() const {
    Stack& stack = *network_.encoder;
    Value x = images_ ? embed_patches() : embed_tokens();
    stack.hidden_states.push_back(x);
    for (const Scope& layer : model_.layers("encoder.layers", network_.layers))
      stack.hidden_states.push_back(x = write_layer(layer, x));
    x = stack.hidden_states.back() =
        model_.layer_norm(images_ ? "post_layernorm" : "final_layer_norm", x, epsilon_);
    if (siglip_ && images_) return write_probe_head(x);
    stack.selected = root_.select(x);
    const int width = siglip_ ? size_in(config_, "projection_size", network_.hidden_size)
                              : blueprint_.size("projection_dim", 512);
    stack.head = siglip_ ? model_.linear({{"head", width, {}}}, *stack.selected, {.bias = true})
                         : root_.linear({{images_ ? "visual_projection" : "text_projection", width, {}}},
                                        *stack.selected);
  }

 private:
  // The first files had a second copy of each part, which prevails.
  static Config part_of(const Config& whole, const std::string& key) {
    return whole.get<Config>(key + "_dict", whole.get<Config>(key, {}));
  }

  Value embed_tokens() const {
    const Scope embeddings = model_ / "embeddings";
    const int width = network_.hidden_size;
    network_.vocab_size = size_in(config_, "vocab_size", siglip_ ? 32000 : 49408);
    network_.context = network_.position_rows =
        size_in(config_, "max_position_embeddings", siglip_ ? 64 : 77);
    const Tensor tokens = embeddings.tensor("token_embedding.weight", {network_.vocab_size, width});
    return embeddings.embed(embeddings.add(tokens, WeightRole::kEmbedding),
                            embeddings.weight("position_embedding.weight", {network_.context, width}));
  }

  // A row's token is its position. CLIP's first row has a patch of zeros, and stands for the whole image.
  Value embed_patches() const {
    const Scope embeddings = model_ / "embeddings";
    const int width = network_.hidden_size, patch = size_in(config_, "patch_size", siglip_ ? 16 : 32);
    const int side = size_in(config_, "image_size", 224) / patch;
    if (side < 1 || side > 256) config_.refuse("image_size", "must be from 1 to 256 patches");
    const int rows = network_.context = network_.vocab_size = side * side + (siglip_ ? 0 : 1);
    Tensor positions = embeddings.tensor("position_embedding.weight", {rows, width});
    if (!siglip_) {
      std::vector<float> values = positions.to_floats();
      std::ranges::transform(embeddings.tensor("class_embedding", {width}).to_floats(), values,
                             values.begin(), std::plus());
      positions = make_tensor(positions.name, positions.shape, values);
    }
    const Tensor kernel = embeddings.tensor("patch_embedding.weight", {width, 3, patch, patch});
    Linear::Segment segment{
        embeddings.add(make_tensor(kernel.name, {width, 3 * patch * patch}, kernel.to_floats()))};
    if (siglip_) segment.bias = embeddings.weight("patch_embedding.bias", {width});
    const Value places = embeddings.embed(embeddings.add(positions));
    const Value x = embeddings.linear(
        {.in = embeddings.input(3 * patch * patch), .segments = {segment}, .residual = places});
    return siglip_ ? x : model_.layer_norm("pre_layrnorm", x, epsilon_);  // so it is spelt
  }

  Value write_mlp(const Scope& block, std::string_view norm, Value x) const {
    constexpr float kQuickSlope = 1.702F;  // quick_gelu(x) = x * sigmoid(slope * x)
    Value y = block.linear({{"mlp.fc1", intermediate_}}, block.layer_norm(norm, x, epsilon_),
                           {.bias = true, .activation = activation_.value_or(Activation::kNone)});
    if (!activation_)
      y = block.map(
          {.in = y, .in_scale = kQuickSlope, .activation = Activation::kSilu, .scale = 1 / kQuickSlope});
    return block.linear({{"mlp.fc2", network_.hidden_size, WeightRole::kDown}}, y,
                        {.bias = true, .residual = x});
  }

  Value write_layer(const Scope& layer, Value x) const {
    const Scope attention = layer / "self_attn";
    const int width = network_.hidden_size;
    const Value projected =
        attention.linear({{"q_proj", width}, {"k_proj", width}, {"v_proj", width, WeightRole::kValue}},
                         layer.layer_norm("layer_norm1", x, epsilon_), {.bias = true});
    x = attention.linear({{"out_proj", width}}, attention.attention(projected, attention_),
                         {.bias = true, .residual = x});
    return write_mlp(layer, "layer_norm2", x);
  }

  // One learned query attends to all patches. Every row asks it, and the first row's answer is kept.
  void write_probe_head(Value x) const {
    const Scope head = model_ / "head";
    const int64_t width = network_.hidden_size;
    if (!config_.get<bool>("vision_use_head", true))
      config_.refuse("vision_use_head", "is false, so images have no embedding", ErrorKind::kUnsupported);
    const Tensor matrix = head.tensor("attention.in_proj_weight", {3 * width, width}),
                 bias = head.tensor("attention.in_proj_bias", {3 * width});
    const std::vector<float> probe = head.tensor("probe", {1, 1, width}).to_floats(),
                             weights = slice_rows(matrix, 0, width).to_floats();
    std::vector<float> query = slice_rows(bias, 0, width).to_floats(), queries;
    for (int64_t i = 0; i < width; ++i)
      query[i] = float(std::inner_product(probe.begin(), probe.end(), &weights[i * width], double(query[i])));
    for (int row = 0; row < network_.context; ++row)
      queries.insert(queries.end(), query.begin(), query.end());

    head.store(head.linear({head.add(slice_rows(matrix, width, 2 * width), WeightRole::kOther),
                            head.add(slice_rows(bias, width, 2 * width))},
                           x),
               attention_.cache_layer);
    AttentionOptions asking = attention_;
    asking.stores = false;
    x = head.attention(head.embed(head.add(make_tensor(matrix.name, {network_.context, width}, queries))),
                       asking);
    Stack& stack = *network_.encoder;
    stack.selected = root_.select(x);
    stack.head = write_mlp(head, "layernorm",
                           head.linear({{"attention.out_proj", width}}, *stack.selected, {.bias = true}));
  }

  Blueprint& blueprint_;
  Network& network_;
  const bool siglip_, images_;
  const Config config_;
  const Scope root_, model_;
  int intermediate_;
  float epsilon_;
  std::optional<AnyActivation> activation_;  // none for quick_gelu
  AttentionOptions attention_;
};

}  // namespace

Family clip() {
  return {{"clip"}, [](Blueprint& it) { ClipEncoder(it, false).write(); }, Task::kFeatureExtraction};
}

Family siglip() {
  return {{"siglip"}, [](Blueprint& it) { ClipEncoder(it, true).write(); }, Task::kFeatureExtraction};
}

}  // namespace plancha::models
