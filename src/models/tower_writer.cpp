#include <cmath>

#include "base/error.h"
#include "models/tower_family.h"

namespace plancha::models {

TowerWriter::TowerWriter(Blueprint& blueprint, const Config& all, const Network& network)
    : vision(blueprint),
      whole(all),
      text(model_config(all)),
      decoder(network),
      root(blueprint.builder.root()) {
  blueprint.builder.begin_plan();
  for (const char* key : {"num_channels", "in_channels"}) vision.refuse_if(vision.size(key, 3) != 3, key);
}

void TowerWriter::read_sizes(std::string_view layers_key, std::string_view heads_key) {
  tower.patch = vision.size("patch_size");
  tower.layers = vision.layer_count(layers_key);
  windowed.resize(tower.layers);
  hidden = vision.size("hidden_size");
  intermediate = vision.size("intermediate_size");
  kv_heads = heads = vision.size(heads_key);
  head_dim = hidden / heads;
  if (head_dim == 0) vision.config.refuse(heads_key, "must be at most the hidden size");
}

void TowerWriter::set_cell(const Config& place, std::string_view key, int side) {
  constexpr int kLongestSide = 64;
  if (side < 1 || side > kLongestSide)
    place.refuse(key, formatted("must merge squares of 1 to {} patches a side", kLongestSide));
  tower.cell = side;
}

void TowerWriter::rotate(double theta, bool lag) {
  const Config rope = rope_parameters(vision.config, {.theta = theta});
  if (const auto type = rope.get<std::string>("rope_type"); type != "axial" && type != "default")
    rope.refuse("rope_type", formatted("'{:.40}' is not supported", type), ErrorKind::kUnsupported);
  if (head_dim % 4 != 0) vision.config.refuse("", "must have heads that are a multiple of 4 wide");
  for (const int first : {0, lag ? 2 : 0})
    for (int i = first; i < head_dim; i += 4)
      tower.frequencies.push_back(
          1 / float(std::pow(rope.get<double>("rope_theta"), double(float(i) / float(head_dim)))));
}

Value TowerWriter::pixels() {
  constexpr int kLargestPatch = 1024;
  if (tower.patch > kLargestPatch) vision.config.refuse("patch_size", "is too large");
  return tower.pixels = root.input(3 * tower.patch * tower.patch);
}

Value TowerWriter::embed_patches(const Scope& module, std::optional<Value> positions, bool has_bias,
                                 int frames) {
  const Value in = pixels();
  std::vector<int64_t> shape = {hidden, 3, tower.patch, tower.patch};
  if (frames > 0) shape.insert(shape.begin() + 2, frames);
  const Tensor kernel = module.tensor("weight", shape);
  const std::vector<float> all = kernel.to_floats();
  const size_t area = size_t(tower.patch) * tower.patch, count = std::max(frames, 1);
  std::vector<float> sums(all.size() / count);
  for (size_t plane = 0; plane < all.size() / area; ++plane)
    for (size_t i = 0; i < area; ++i) sums[plane / count * area + i] += all[plane * area + i];
  Linear::Segment segment{module.add(make_tensor(kernel.name, {hidden, root.width(in)}, sums))};
  if (has_bias) segment.bias = module.weight("bias", {hidden});
  return module.linear({.in = in, .segments = {segment}, .residual = positions});
}

Value TowerWriter::norm(const Scope& scope, std::string_view name, Value x) const {
  return centred ? scope.layer_norm(name, x, epsilon) : scope.rms_norm(name, x, epsilon);
}

Value TowerWriter::attend(const Scope& layer, Value projected, AttentionOptions options) {
  if (!cache_layer_) cache_layer_ = vision.builder.add_cache_layer({kv_heads, head_dim});
  options.heads = heads;
  options.cache_layer = *cache_layer_;
  options.mask = Mask::kBidirectional;
  if (!tower.frequencies.empty()) options.rotary = 0;
  if (!windowed[layer.layer()]) tower.key_products += int64_t(2) * heads * head_dim;
  return layer.attention(projected, options);
}

Value TowerWriter::block(const Scope& layer, Value x) {
  const Scope attention = layer / names.attention;
  const int64_t width = int64_t(heads) * head_dim;
  Value y = norm(layer, names.attention_norm, x);
  y = attention.has("qkv")
          ? attention.linear({{"qkv", 3 * width}}, y, {.bias = bias})
          : attention.linear({{"q_proj", width}, {"k_proj", width}, {"v_proj", width}}, y, {.bias = bias});
  x = attention.linear({{names.attention_out, hidden}}, attend(layer, y), {.bias = bias, .residual = x});

  y = norm(layer, names.mlp_norm, x);
  const LinearOptions options{.bias = bias, .activation = activation, .gated = !names.gate.empty()};
  y = options.gated ? layer.linear({{names.gate, intermediate}, {names.up, intermediate}}, y, options)
                    : layer.linear({{names.up, intermediate}}, y, options);
  return layer.linear({{names.down, hidden}}, y, {.bias = bias, .residual = x});
}

Value TowerWriter::merge(Value x, Pooling pooling) const {
  return root.select(x, pooling, pooling == Pooling::kJoin ? tower.cell * tower.cell : 1);
}

Tensor flattened(const Tensor& tensor) {
  const std::vector<float> values = tensor.to_floats();
  if (values.empty() || tensor.shape.empty()) fail(ErrorKind::kBadFile, "tensor {} is empty", tensor.name);
  return make_tensor(tensor.name, {tensor.shape[0], std::ssize(values) / tensor.shape[0]}, values);
}

}  // namespace plancha::models
