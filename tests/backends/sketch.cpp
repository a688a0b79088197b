#include "backends/sketch.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/half.h"

namespace plancha::test {
namespace {

/// The byte of a file block at which its f16 scale lies. An offset, if the format has one, follows it.
int scale_place(Format format) {
  return format == Format::kQ2_K ? 80 : format == Format::kQ3_K ? 108 : format == Format::kQ6_K ? 208 : 0;
}

}  // namespace

std::vector<float> Sketch::normal(int64_t count, float deviation, float mean) {
  std::vector<float> values(count);
  std::normal_distribution<float> distribution(mean, deviation);
  for (float& value : values) value = distribution(random_);
  return values;
}

Weight Sketch::add(Tensor tensor) {
  tensor.name = "weight." + std::to_string(program.weights.size());
  program.weights.push_back(std::move(tensor));
  return Weight(program.weights.size() - 1);
}

Weight Sketch::vector(int width, float deviation, float mean) {
  return add(make_tensor("", {width}, normal(width, deviation, mean)));
}

std::vector<std::byte> Sketch::random_blocks(Format format, int64_t weights, float scale) {
  const FormatInfo& about = info(format);
  std::vector<std::byte> data(stored_bytes(format, weights));
  for (std::byte& byte : data) byte = std::byte(random_());
  for (size_t block = 0; block < data.size(); block += about.file_block_bytes) {
    const float signed_scale =
        std::uniform_real_distribution(0.5F, 1.5F)(random_) * (random_() % 2 ? scale : -scale);
    // This offset centres the weights. The K-quants subtract theirs.
    const float middle = float(1 << about.bits) / 2 * signed_scale;
    const uint16_t halves[] = {float_to_f16(signed_scale), float_to_f16(about.two_level ? middle : -middle)};
    std::memcpy(&data[block + scale_place(format)], halves, about.offset ? 4 : 2);
  }
  return data;
}

Weight Sketch::matrix(Format format, int rows, int columns, float deviation) {
  if (deviation == 0) deviation = 1 / std::sqrt(float(columns));
  const int64_t count = int64_t(rows) * columns;
  if (info(format).quantised()) {
    std::vector<float> probe(2048);
    dequantise(format, random_blocks(format, 2048, 1).data(), probe);
    const float unscaled =
        std::sqrt(std::inner_product(probe.begin(), probe.end(), probe.begin(), 0.0F) / 2048);
    return add(make_tensor("", format, {rows, columns}, random_blocks(format, count, deviation / unscaled)));
  }
  const std::vector<float> values = normal(count, deviation);
  if (format == Format::kF32) return add(make_tensor("", {rows, columns}, values));
  std::vector<uint16_t> halves(count);
  std::transform(values.begin(), values.end(), halves.begin(),
                 format == Format::kF16 ? float_to_f16 : float_to_bf16);
  const auto bytes = std::as_bytes(std::span(halves));
  return add(make_tensor("", format, {rows, columns}, {bytes.begin(), bytes.end()}));
}

int Sketch::cache_layer(CacheLayer layer) {
  program.cache_layers.push_back(layer);
  return int(program.cache_layers.size() - 1);
}

Value Sketch::value(int width, Rows rows) {
  plan().values.push_back({rows, width});
  return Value(plan().values.size() - 1);
}

Value Sketch::input(int width, Rows rows) { return plan().inputs.emplace_back(value(width, rows)); }

Value Sketch::embed(Embed op) {
  op.out = value(int(program.weights[op.tokens].columns()));
  plan().ops.emplace_back(op);
  return op.out;
}

Value Sketch::norm(Value in, bool centred, bool bias) {
  Norm op{.in = in, .weight = vector(width(in), 0.3F, 1), .epsilon = 1e-5F, .centred = centred};
  if (bias) op.bias = vector(width(in), 0.5F);
  return norm(op);
}

Value Sketch::norm(Norm op) {
  op.out = value(width(op.in), plan().values[op.in].rows);
  plan().ops.emplace_back(op);
  return op.out;
}

Value Sketch::map(Map op) {
  op.out = value(width(op.in), plan().values[op.in].rows);
  plan().ops.emplace_back(op);
  return op.out;
}

Value Sketch::linear(Linear op) {
  int outputs = 0;
  for (const Linear::Segment& segment : op.segments) outputs += int(program.weights[segment.matrix].rows());
  op.out = value(op.gated ? outputs / 2 : outputs, plan().values[op.in].rows);
  plan().ops.emplace_back(op);
  return op.out;
}

Value Sketch::linear(Value in, Format format, int outputs) {
  return linear({.in = in, .segments = {{matrix(format, outputs, width(in))}}});
}

Value Sketch::route(Route op) {
  op.out = value(RouteRow{op.chosen}.width(), plan().values[op.in].rows);
  plan().ops.emplace_back(op);
  return op.out;
}

Value Sketch::experts(Experts op) {
  op.out = value(int(program.weights[op.down.matrix].rows()) / op.count, plan().values[op.in].rows);
  plan().ops.emplace_back(op);
  return op.out;
}

Value Sketch::rope_store(RopeStore op) {
  if (op.heads) op.queries = value(op.heads * program.cache_layers[op.cache_layer].head_dim);
  plan().ops.emplace_back(op);
  return op.queries.value_or(-1);
}

Value Sketch::attention(Attention op) {
  op.out = value(width(op.queries));
  op.scale = 1.5F / std::sqrt(float(program.cache_layers[op.cache_layer].head_dim));
  plan().ops.emplace_back(op);
  return op.out;
}

Value Sketch::scan(StateLayer layer, bool tiled) {
  if (layer.value_heads)
    layer.channels = 2 * layer.key_heads * layer.key_dim + layer.value_heads * layer.value_dim;
  Scan op{.in = input(layer.input_width()),
          .out = value(layer.output_width()),
          .state_layer = int(program.state_layers.size()),
          .convolution = matrix(Format::kF32, layer.channels, layer.taps),
          .epsilon = 1e-6F,
          .tiled = tiled};
  if (layer.value_heads) {
    std::vector<float> rates = normal(layer.value_heads, 2, -2);
    for (float& rate : rates) rate = -std::exp(rate);
    op.decay_rate = add(make_tensor("", {layer.value_heads}, rates));
    op.decay_bias = vector(layer.value_heads);
    op.norm = vector(layer.value_dim, 0.3F, 1);
  }
  program.state_layers.push_back(layer);
  plan().ops.emplace_back(op);
  return op.out;
}

Value Sketch::select(Value in, Pooling pooling, int joined) {
  const Select op{in, value(width(in) * joined, Rows::kOutputs), pooling};
  plan().ops.emplace_back(op);
  return op.out;
}

Batch Sketch::batch(std::vector<Span> spans, std::vector<Value> wanted, int plan) {
  Batch batch{.plan = plan, .spans = std::move(spans), .wanted = std::move(wanted)};
  for (const Span& span : batch.spans) {
    batch.tokens.resize(batch.tokens.size() + span.length);
    batch.outputs.push_back({batch.rows() - 1});
  }
  for (const Value input : program.plans[plan].inputs) {
    const auto [rows, width] = program.plans[plan].values[input];
    batch.inputs.push_back(
        normal(width * int64_t(rows == Rows::kTokens ? batch.rows() : batch.outputs.size())));
  }
  for (const Op& op : program.plans[plan].ops) {
    const auto* rope = std::get_if<RopeStore>(&op);
    if (!rope) continue;
    for (const std::optional<int> index : {rope->rotary, rope->query_rotary}) {
      if (!index) continue;
      batch.rotations.resize(std::max<size_t>(batch.rotations.size(), *index + 1));
      std::vector<float>& table = batch.rotations[*index];
      for (const int dim = program.cache_layers[rope->cache_layer].head_dim;
           int(table.size()) < batch.rows() * dim;) {
        const std::vector<float> angles = normal(dim / 2, 3);
        for (const float angle : angles) table.push_back(std::cos(angle));
        for (const float angle : angles) table.push_back(std::sin(angle));
      }
    }
  }
  return batch;
}

Pages::Pages(int count) : count_(count), free_(count) {
  std::iota(free_.begin(), free_.end(), 0);
  std::shuffle(free_.begin(), free_.end(), std::mt19937(count));
}

int Pages::take() {
  const int page = free_.at(free_.size() - 1);
  free_.pop_back();
  return page;
}

Span Pages::advance(Span& span, int length, const std::vector<CacheGroup>& groups) {
  span.start += span.length;
  span.length = length;
  span.pages.resize(groups.size());
  for (size_t group = 0; group < groups.size(); ++group) {
    std::vector<int>& pages = span.pages[group];
    while (int(pages.size()) * kPageTokens < span.start + length) pages.push_back(take());
    if (const int window = groups[group].window)
      std::fill_n(pages.begin(), std::max(span.start + 1 - window, 0) / kPageTokens, -1);
  }
  return span;
}

}  // namespace plancha::test
