#include "plan/builder.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/scaled.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

// Quantising by activation order mixes a matrix's groups, alike in those that read one input. Sorts their
// columns by group, and returns the order in which they then want the input's; or nothing.
std::vector<float> sort_columns(std::vector<Tensor>& matrices) {
  std::vector<Tensor> all;
  std::vector<float> columns;
  for (const Tensor& matrix : matrices) {
    const std::optional<SortedMatrix> sorted = sorted_by_group(matrix);
    if (!sorted || (!all.empty() && sorted->columns != columns)) return {};
    all.push_back(sorted->matrix);
    columns = sorted->columns;
  }
  matrices = all;
  return columns;
}

}  // namespace

Builder::Builder(std::string model, Tensors tensors, std::optional<Recipe> recipe)
    : model_(std::move(model)), tensors_(std::move(tensors)), recipe_(recipe) {}

Scope Builder::root() { return {*this, ""}; }

Scope Builder::base(std::string_view prefix) { return root().has(prefix) ? root() / prefix : root(); }

int Builder::begin_plan() {
  program_.plans.emplace_back();
  return int(program_.plans.size()) - 1;
}

int Builder::add_cache_layer(CacheLayer layer) {
  if (layer.head_dim > kMaxHeadDim)
    fail(ErrorKind::kUnsupported, "{}: heads are {} wide, and at most {} is supported", model_,
         layer.head_dim, kMaxHeadDim);
  program_.cache_layers.push_back(layer);
  return int(program_.cache_layers.size()) - 1;
}

int Builder::add_state_layer(StateLayer layer) {
  if (layer.taps < 1 || layer.taps > kMaxTaps)
    fail(ErrorKind::kUnsupported, "{}: a convolution has {} taps, and at most {} are supported", model_,
         layer.taps, kMaxTaps);
  if (std::max(layer.key_dim, layer.value_dim) > kMaxStateDim)
    fail(ErrorKind::kUnsupported, "{}: recurrent heads are {} wide, and at most {} is supported", model_,
         std::max(layer.key_dim, layer.value_dim), kMaxStateDim);
  if (layer.value_heads != 0)
    layer.channels = 2 * layer.key_heads * layer.key_dim + layer.value_heads * layer.value_dim;
  program_.state_layers.push_back(layer);
  return int(program_.state_layers.size()) - 1;
}

Scope Builder::adopt(std::string_view prefix, const Tensors& tensors) {
  const Scope scope = root() / prefix;
  for (const auto& [name, tensor] : tensors) tensors_.emplace(scope.path_ + name, tensor);
  return scope;
}

void Builder::allow_unused(std::initializer_list<std::string_view> fragments) {
  optional_.insert(optional_.end(), fragments.begin(), fragments.end());
}

Program Builder::finish() {
  for (const auto& entry : tensors_) {
    const std::string& name = entry.first;
    const auto in_name = [&](const std::string& fragment) {
      return name.find(fragment) != std::string::npos;
    };
    if (used_.contains(name) || std::ranges::any_of(optional_, in_name)) continue;
    // GPTQ gives a bias of zeros to layers that have none.
    if (!name.ends_with(".bias") ||
        std::ranges::any_of(entry.second.to_floats(), [](float it) { return it != 0; }))
      fail(ErrorKind::kBadFile, "{}: the config has no use for the tensor {}", model_, name);
  }
  assign_cache_groups(program_.cache_layers);
  return std::move(program_);
}

Scope Scope::operator/(std::string_view name) const {
  Scope inner = *this;
  inner.path_ = formatted("{}{}.", path_, name);
  return inner;
}

std::vector<Scope> Scope::layers(std::string_view name, int count) const {
  std::vector<Scope> scopes;
  for (int index = 0; index < count; ++index) {
    scopes.push_back(*this / name / std::to_string(index));
    scopes.back().layer_ = index;
    scopes.back().layers_ = count;
  }
  return scopes;
}

Scope Scope::beside(const Scope& layer) const {
  Scope placed = layer;
  placed.path_ = path_;
  return placed;
}

bool Scope::has(std::string_view name) const {
  const Tensors& tensors = builder_->tensors_;
  const std::string path = path_ + std::string(name);
  const auto inside = tensors.lower_bound(path + '.');
  return tensors.contains(path) || (inside != tensors.end() && inside->first.starts_with(path + '.'));
}

Tensor Scope::tensor(std::string_view name, const std::vector<int64_t>& shape) const {
  const std::string path = path_ + std::string(name);
  const auto found = builder_->tensors_.find(path);
  if (found == builder_->tensors_.end())
    fail(ErrorKind::kBadFile, "{}: the tensor {} is missing", builder_->model_, path);
  const Tensor& tensor = found->second;
  const auto fits = [](int64_t wanted, int64_t size) { return size > 0 && (wanted == size || wanted == -1); };
  if (!std::ranges::equal(shape, tensor.shape, fits))
    fail(ErrorKind::kBadFile, "{}: the tensor {} has shape [{}], but the config implies [{}]",
         builder_->model_, path, join(tensor.shape, ", "), join(shape, ", "));
  builder_->used_.insert(path);
  return tensor;
}

float Scope::scalar(std::string_view name) const {
  const auto found = builder_->tensors_.find(path_ + std::string(name));
  const size_t rank = found == builder_->tensors_.end() ? 0 : found->second.shape.size();
  return tensor(name, std::vector<int64_t>(rank, 1)).to_floats().front();
}

Weight Scope::add(Tensor tensor, Role role) const {
  if (role && builder_->recipe_)
    tensor = builder_->recipe_->apply(tensor, {*role, std::max(layer_, 0), layers_});
  if (int(tensor.format) >= kFormatCount)
    tensor = convert(tensor, info(tensor.format).widened.value_or(Format::kF32));
  builder_->program_.weights.push_back(std::move(tensor));
  return Weight(builder_->program_.weights.size()) - 1;
}

Weight Scope::weight(std::string_view name, const std::vector<int64_t>& shape) const {
  return add(tensor(name, shape));
}

int Scope::width(Value value) const { return plan().values[value].width; }

Value Scope::new_value(Rows rows, int64_t width) const {
  plan().values.push_back({rows, int(width)});
  return Value(plan().values.size()) - 1;
}

void Scope::emit(Op op) const {
  // Embeddings go with the first layer, and heads with the last.
  std::vector<int>& layers = plan().layers;
  layers.push_back(layer_ >= 0 ? layer_ : layers.empty() ? 0 : layers.back());
  plan().ops.push_back(std::move(op));
}

Value Scope::input(int width) const { return plan().inputs.emplace_back(new_value(Rows::kTokens, width)); }

Value Scope::embed(Embed op) const {
  op.out = new_value(Rows::kTokens, builder_->program_.weights[op.tokens].columns());
  emit(op);
  return op.out;
}

Value Scope::embed(Weight tokens, std::optional<Weight> positions, std::optional<Weight> types) const {
  return embed({.tokens = tokens, .positions = positions, .token_types = types});
}

Value Scope::norm(Norm op) const {
  if (op.parts > 1 && width(op.in) % (4 * op.parts) != 0)
    fail(ErrorKind::kUnsupported, "{}: a norm's parts must be a multiple of 4 wide", builder_->model_);
  op.out = like(op.in, width(op.in));
  emit(op);
  return op.out;
}

Value Scope::map(Map op) const {
  if (op.factor_column % 4 != 0)
    fail(ErrorKind::kUnsupported, "{}: a factor must start at a multiple of 4 columns", builder_->model_);
  op.out = like(op.in, width(op.in));
  emit(op);
  return op.out;
}

Value Scope::rms_norm(Weight weight, Value in, float epsilon) const {
  return norm({.in = in, .weight = weight, .epsilon = epsilon});
}

Value Scope::rms_norm(std::string_view name, Value in, float epsilon) const {
  return rms_norm((*this / name).weight("weight", {width(in)}), in, epsilon);
}

Value Scope::layer_norm(std::string_view name, Value in, float epsilon) const {
  const Scope module = *this / name;
  const bool tensorflow_names = module.has("gamma");
  const Weight weight = module.weight(tensorflow_names ? "gamma" : "weight", {width(in)});
  const Weight bias = module.weight(tensorflow_names ? "beta" : "bias", {width(in)});
  return norm({.in = in, .weight = weight, .bias = bias, .epsilon = epsilon, .centred = true});
}

Value Scope::linear(Linear op) const {
  int64_t outputs = 0;
  for (const Linear::Segment& segment : op.segments)
    outputs += builder_->program_.weights[segment.matrix].rows();
  op.out = like(op.in, op.gated ? outputs / 2 : outputs);
  emit(op);
  return op.out;
}

Value Scope::linear(Linear::Segment segment, Value in) const {
  return linear({.in = in, .segments = {segment}});
}

Value Scope::linear(std::initializer_list<Projection> projections, Value in,
                    const LinearOptions& options) const {
  if (const auto* own = std::get_if<Custom>(&options.activation)) {
    if (options.residual) fail(ErrorKind::kUnsupported, "a custom activation cannot have a residual");
    const LinearOptions bare{.bias = options.bias, .transposed = options.transposed};
    Custom op = *own;
    if (!options.gated) return custom(op, linear(projections, in, bare));
    const Value gate = linear({projections.begin()[0]}, in, bare);
    op.factor = linear({projections.begin()[1]}, in, bare);
    return custom(op, gate);
  }
  Linear op{.in = in,
            .activation = std::get<Activation>(options.activation),
            .gated = options.gated,
            .residual = options.residual};
  std::vector<Tensor> matrices;
  for (const Projection& projection : projections) {
    const Scope module = *this / projection.name;
    matrices.push_back(options.transposed
                           ? transpose(module.tensor("weight", {width(in), projection.outputs}))
                           : module.tensor("weight", {projection.outputs, width(in)}));
  }
  if (const std::vector<float> columns = sort_columns(matrices); !columns.empty())
    op.in = map({.in = in, .columns = add(make_tensor(matrices[0].name + "'s order", {width(in)}, columns))});
  for (const Projection& projection : projections) {
    const Scope module = *this / projection.name;
    op.segments.push_back({add(projection.view(matrices[op.segments.size()]), projection.role)});
    if (options.bias)
      op.segments.back().bias = add(projection.view(module.tensor("bias", {projection.outputs})));
  }
  return linear(op);
}

void Scope::store(Value in, int cache_layer) const {
  emit(RopeStore{.in = in, .heads = 0, .cache_layer = cache_layer});
}

Value Scope::attention(Value in, const AttentionOptions& options) const {
  const int head_dim = builder_->program_.cache_layers[options.cache_layer].head_dim;
  Value queries = in;
  if (options.mask != Mask::kCross) {
    queries = like(in, int64_t(options.heads) * head_dim);
    emit(RopeStore{in, queries, options.heads, options.cache_layer, options.rotary, options.query_norm,
                   options.key_norm, options.epsilon, options.query_rotary, options.value_norm,
                   options.stores});
  }
  const Value out = like(in, width(queries));
  emit(Attention{queries, out, options.heads, options.cache_layer, options.mask,
                 options.scale.value_or(1 / std::sqrt(float(head_dim))), options.relative_bias,
                 options.radius, options.soft_cap, options.sinks, options.gate, options.sees_blocks});
  return out;
}

Value Scope::route(Route op) const {
  op.out = like(op.in, RouteRow{op.chosen}.width());
  emit(op);
  return op.out;
}

Value Scope::experts(Experts op) const {
  op.out = like(op.in, builder_->program_.weights[op.down.matrix].rows() / op.count);
  emit(op);
  return op.out;
}

Value Scope::scan(Scan op) const {
  op.out = like(op.in, builder_->program_.state_layers[op.state_layer].output_width());
  emit(op);
  return op.out;
}

Value Scope::select(Value in, Pooling pooling, int joined) const {
  const Value out = new_value(Rows::kOutputs, int64_t(width(in)) * joined);
  emit(Select{in, out, pooling});
  return out;
}

void Scope::sample(Value logits) const { emit(Sample{logits}); }

Value Scope::custom(Custom op, Value in) const {
  op.inputs = {in};
  op.out = like(in, width(in));
  emit(op);
  return op.out;
}

}  // namespace plancha
