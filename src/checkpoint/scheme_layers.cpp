// The tensors that each library stores for a quantised layer.
#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/bit_fields.h"
#include "checkpoint/scaled.h"
#include "checkpoint/scheme.h"
#include "checkpoint/stacks.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

// These round activations or the cache, for kernels that we do not have.
constexpr std::string_view kActivationScales[] = {
    ".input_scale",      ".activation_scale", ".input_global_scale",
    ".input_zero_point", ".output_scale",     ".q_scale",
    ".k_scale",          ".v_scale",          "_proj_activation_scale"};

// Takes one layer's tensors out of a model's, and checks them.
class QuantisedLayer {
 public:
  QuantisedLayer(Tensors& tensors, std::string prefix, const Scheme& scheme, std::string_view model)
      : tensors_(tensors), prefix_(std::move(prefix)), scheme_(scheme), model_(model) {}

  Tensor read() {
    matrix_.name = prefix_ + "weight";
    if (scheme_.method == Scheme::kAwq || scheme_.method == Scheme::kGptq) {
      scheme_.method == Scheme::kAwq ? read_awq() : read_gptq();
      return scheme_.conv1d && prefix_.contains(".c_") ? transpose(scaled(matrix_)) : scaled(matrix_);
    }
    read_codes();
    read_scales();
    read_zeros();
    return scaled(matrix_);
  }

  // gpt-oss: blocks [experts, outputs, groups, 16] and scales [experts, outputs, groups]. Its floats have
  // each matrix transposed.
  Tensor read_mxfp4_stack() {
    const Tensor blocks = take("_blocks", {kU8}, {-1, -1, -1, kBlockWeights / 2});
    const Shape groups(blocks.shape.begin(), blocks.shape.end() - 1);
    const int64_t inputs = groups[2] * kBlockWeights;
    Tensor stack = scaled({prefix_, ScaledMatrix::kFloat4, 4,
                           fields_across(as_matrix(join_last_dimensions(blocks)), 4, inputs),
                           as_matrix(take("_scales", {kU8}, groups)), 1, kBlockWeights});
    stack.shape = {groups[0], groups[1], inputs};
    return transpose_each(stack);
  }

  // transformers 5's FP8 experts, whose scales are stacked as they are.
  Tensor read_float8_stack() {
    std::vector<Tensor> matrices = unstack_matrices(take("", {kF8_E4M3}));
    const std::vector<Tensor> scales =
        unstack_matrices(take("_scale_inv", {kF32, kBF16, kF16, kU8}, {std::ssize(matrices), -1, -1}));
    const std::string inner = prefix_ + '.';
    for (size_t i = 0; i < matrices.size(); ++i) {
      Tensors expert = {{inner + "weight", matrices[i]}, {inner + "weight_scale_inv", scales[i]}};
      matrices[i] = QuantisedLayer(expert, inner, scheme_, model_).read();
    }
    Tensor stack = stack_matrices(matrices);
    stack.name = prefix_;
    return stack;
  }

 private:
  using enum Format;
  using Shape = std::vector<int64_t>;

  // qweight [inputs, outputs / 8], qzeros [groups, outputs / 8], scales [groups, outputs]
  void read_awq() {
    const Tensor words = transpose(take("qweight", {kI32}, {-1, -1}));
    matrix_.bits = 4;
    matrix_.codes = fields_down(words, 4, 8 * words.rows(), true);
    matrix_.scales = transpose(take("scales", {kF16, kBF16, kF32}, {-1, rows()}));
    matrix_.zeros = fields_down(transpose(take("qzeros", {kI32}, {groups(), words.rows()})), 4, rows(), true);
    find_groups("");
  }

  // qweight [inputs * bits / 32, outputs], qzeros [groups, outputs * bits / 32], scales [groups, outputs]
  void read_gptq() {
    const Tensor words = transpose(take("qweight", {kI32}, {-1, -1}));
    matrix_.scales = transpose(take("scales", {kF16, kBF16, kF32}, {-1, words.rows()}));
    const Tensor zeros = take("qzeros", {kI32}, {groups(), -1});
    const int bits = matrix_.bits = bits_of(zeros, words.rows());
    matrix_.codes = fields_across(words, bits, words.columns() * 32 / bits);
    matrix_.zeros = fields_down(transpose(zeros), bits, rows());
    matrix_.zero = scheme_.zeros_less_one;
    find_groups("g_idx");
  }

  void read_codes() {
    const Tensor stored = has("weight_packed") ? take("weight_packed", {kI32, kU8}, {-1, -1})
                                               : take("weight", {kF8_E4M3, kI8, kU8}, {-1, -1});
    if (stored.format == kU8) {
      matrix_.kind = ScaledMatrix::kFloat4, matrix_.bits = 4;
      matrix_.codes = fields_across(stored, 4, 2 * stored.columns());
    } else if (stored.format == kI32) {
      const Tensor stated = take("weight_shape", {kI64, kI32}, {2});
      const std::vector<float> shape = stated.to_floats();
      if (shape[0] != float(stored.rows()) || shape[1] < 1 || shape[1] > 32 * float(stored.columns()))
        refuse(stated, "contradicts the packed weight");
      matrix_.bits = bits_of(stored, int64_t(shape[1]));
      matrix_.codes = fields_across(stored, matrix_.bits, int64_t(shape[1]));
    } else {
      matrix_.kind = stored.format == kI8 ? ScaledMatrix::kInteger : ScaledMatrix::kFloat8, matrix_.bits = 8;
      matrix_.codes = stored;
    }
    // transformers' FP8 packs four-bit floats in I8 and U8, which would read as something else here.
    if (scheme_.method == Scheme::kFp8 && stored.format != kF8_E4M3) refuse_type(stored);
  }

  // weight_scale_inv multiplies too: it is the inverse of the scale that quantised.
  void read_scales() {
    const std::string_view name = has("weight_scale_inv") ? "weight_scale_inv" : "weight_scale";
    matrix_.scales = as_grid(take(name, {kF32, kBF16, kF16, kF8_E4M3, kU8}));
    matrix_.block_rows = size_of_parts(rows(), matrix_.scales.rows(), scheme_.block_rows);
    find_groups("weight_g_idx");
    if (matrix_.kind != ScaledMatrix::kFloat4 || matrix_.scales.format == kU8) return;
    const bool divides = scheme_.method == Scheme::kCompressedTensors;
    const Tensor whole = take(divides ? "weight_global_scale" : "weight_scale_2", {kF32, kBF16, kF16});
    if (whole.rows() * whole.columns() != 1) refuse(whole, "must be one number");
    matrix_.factor = divides ? 1 / whole.to_floats().front() : whole.to_floats().front();
    if (!std::isfinite(matrix_.factor)) refuse(whole, "gives weights that are not finite");
  }

  // Packed zero points have the codes' bias, and plain ones are signed.
  void read_zeros() {
    if (matrix_.kind == ScaledMatrix::kInteger) matrix_.zero = 1 << (matrix_.bits - 1);
    if (!has("weight_zero_point")) return;
    const Tensor stored = take("weight_zero_point", {kI32, kI8, kF8_E4M3});
    if (matrix_.kind != ScaledMatrix::kInteger) {
      if (std::ranges::any_of(stored.to_floats(), [](float it) { return it != 0; }))
        refuse(stored, "must be zeros");
    } else if (stored.format == kI32) {
      expect_shape(stored, {ceil_div<int64_t>(matrix_.scales.rows() * matrix_.bits, 32), groups()});
      matrix_.zeros = fields_down(stored, matrix_.bits, matrix_.scales.rows());
      matrix_.zero = 0;
    } else {
      if (stored.format != kI8) refuse_type(stored);
      matrix_.zeros = as_grid(stored);
      expect_shape(*matrix_.zeros, matrix_.scales.shape);
    }
  }

  // From the tensor that lists each column's group, if there is one; quantising by activation order mixes
  // them.
  void find_groups(std::string_view list_name) {
    const int64_t columns = matrix_.codes.columns();
    if (list_name.empty() || !has(list_name)) {
      matrix_.group_columns = size_of_parts(columns, groups(), scheme_.group_columns);
      return;
    }
    const Tensor list = take(list_name, {kI32, kI64}, {columns});
    for (const float group : list.to_floats()) {
      if (group < 0 || group >= float(groups())) refuse(list, "names a group that has no scale");
      matrix_.group_of.push_back(int64_t(group));
    }
    matrix_.group_columns = std::max<int64_t>(std::ranges::count(matrix_.group_of, 0), 1);
    for (int64_t i = 0; i < columns; ++i)
      if (matrix_.group_of[i] != i / matrix_.group_columns) return;
    matrix_.group_of.clear();
  }

  // The last part may be short, so a size cannot be had by dividing.
  int64_t size_of_parts(int64_t length, int64_t parts, Shape sizes) const {
    sizes.insert(sizes.end(), {1, length});
    const auto found = std::ranges::find(sizes, parts, [&](int64_t size) { return (length - 1) / size + 1; });
    if (found == sizes.end())
      refuse(matrix_.scales, "has a shape that contradicts its weight's and the config");
    return *found;
  }

  // Of the `count` fields in each row of words.
  int bits_of(const Tensor& words, int64_t count) const {
    const int64_t bits = words.columns() * 32 / count;
    if (bits < 2 || bits > 8 || ceil_div<int64_t>(count * bits, 32) != words.columns())
      refuse(words, "has a shape that contradicts its weight's");
    return int(bits);
  }

  // One number, one for each row, and ModelOpt's [rows, 1, columns, 1] all become matrices.
  Tensor as_grid(const Tensor& tensor) const {
    const Shape& shape = tensor.shape;
    if (shape.size() == 2) return tensor;
    const bool spaced = shape.size() == 4 && shape[1] == 1 && shape[3] == 1;
    if (shape.size() > 1 && !spaced) refuse(tensor, "must be a matrix");
    std::vector<std::byte> scratch;
    const std::byte* data = tensor.source->read(0, tensor.rows(), scratch);
    return make_tensor(tensor.name, tensor.format,
                       spaced ? Shape{shape[0], shape[2]} : Shape{tensor.columns(), 1},
                       {data, data + tensor.bytes()});
  }

  int64_t rows() const { return matrix_.codes.rows(); }
  int64_t groups() const { return matrix_.scales.columns(); }
  bool has(std::string_view name) const { return tensors_.contains(prefix_ + std::string(name)); }

  Tensor take(std::string_view name, std::initializer_list<Format> formats, const Shape& shape = {}) {
    const auto node = tensors_.extract(prefix_ + std::string(name));
    if (!node) fail(ErrorKind::kBadFile, "{}: the tensor {}{} is missing", model_, prefix_, name);
    if (std::ranges::count(formats, node.mapped().format) == 0) refuse_type(node.mapped());
    if (!shape.empty()) expect_shape(node.mapped(), shape);
    return node.mapped();
  }

  // -1 stands for any length.
  void expect_shape(const Tensor& tensor, const Shape& shape) const {
    if (!std::ranges::equal(shape, tensor.shape,
                            [](int64_t wanted, int64_t size) { return wanted == size || wanted == -1; }))
      refuse(tensor, formatted("has shape [{}], but its layer implies [{}]", join(tensor.shape, ", "),
                               join(shape, ", ")));
  }

  [[noreturn]] void refuse(const Tensor& tensor, std::string_view problem,
                           ErrorKind kind = ErrorKind::kBadFile) const {
    fail(kind, "{}: the tensor {} {}", model_, tensor.name, problem);
  }
  [[noreturn]] void refuse_type(const Tensor& tensor) const {
    refuse(tensor, formatted("is stored as {}, which is not supported", info(tensor.format).name),
           ErrorKind::kUnsupported);
  }

  Tensors& tensors_;
  std::string prefix_;
  const Scheme& scheme_;
  std::string_view model_;
  ScaledMatrix matrix_{};
};

}  // namespace

Tensors assemble(Tensors stored, const Scheme& scheme, std::string_view model) {
  // A float8 weight is one too: without its scale, it would load as if that were 1.
  std::map<std::string, Tensor (QuantisedLayer::*)()> layers;
  for (const auto& [name, tensor] : stored) {
    const bool narrow = is_integer(tensor.format) || tensor.format == Format::kF8_E4M3;
    if (name.ends_with(".qweight") || name.ends_with(".weight_packed") ||
        (narrow && name.ends_with(".weight")))
      layers[name.substr(0, name.rfind('.') + 1)] = &QuantisedLayer::read;
    else if (scheme.method == Scheme::kMxfp4 && name.ends_with("_blocks"))
      layers[name.substr(0, name.rfind('_'))] = &QuantisedLayer::read_mxfp4_stack;
    else if (tensor.format == Format::kF8_E4M3 && name.ends_with("_proj"))
      layers[name] = &QuantisedLayer::read_float8_stack;
  }
  for (const auto& [prefix, read] : layers) {
    const Tensor weight = (QuantisedLayer(stored, prefix, scheme, model).*read)();
    if (!stored.emplace(weight.name, weight).second)
      fail(ErrorKind::kBadFile, "{}: the tensor {} is there both quantised and not", model, weight.name);
  }
  std::erase_if(stored, [](const auto& entry) {
    return is_integer(entry.second.format) ||  // buffers, such as position_ids
           std::ranges::any_of(kActivationScales,
                               [&](std::string_view it) { return entry.first.ends_with(it); });
  });
  return stored;
}

}  // namespace plancha
