#pragma once

#include <random>

#include "plan/batch.h"
#include "plan/program.h"

namespace plancha::test {

/// A small Program with seeded random weights, written an op at a time into its last plan.
class Sketch {
 public:
  Program program{.plans = {Plan{}}};

  Plan& plan() { return program.plans.back(); }
  int width(Value value) { return plan().values[value].width; }
  std::vector<float> normal(int64_t count, float deviation = 1, float mean = 0);

  Weight vector(int width, float deviation = 1, float mean = 0);
  /// By default, scaled so that inputs near 1 give outputs near 1.
  Weight matrix(Format format, int rows, int columns, float deviation = 0);
  int cache_layer(CacheLayer layer);

  Value value(int width, Rows rows = Rows::kTokens);
  Value input(int width, Rows rows = Rows::kTokens);
  Value embed(Embed op);
  Value norm(Value in, bool centred = false, bool bias = false);
  Value norm(Norm op);
  Value map(Map op);
  Value linear(Linear op);
  Value linear(Value in, Format format, int outputs);
  Value route(Route op);
  Value experts(Experts op);
  /// Returns the queries; -1 if there are none.
  Value rope_store(RopeStore op);
  Value attention(Attention op);
  /// A new state layer and its op, with random weights and an input of its own.
  Value scan(StateLayer layer, bool tiled = false);
  Value select(Value in, Pooling pooling = Pooling::kMean, int joined = 1);

  /// A step of `plan` with random inputs and rotations, tokens of 0, and an output for each span's last row.
  Batch batch(std::vector<Span> spans, std::vector<Value> wanted, int plan = 0);

 private:
  Weight add(Tensor tensor);
  std::vector<std::byte> random_blocks(Format format, int64_t weights, float scale);

  std::mt19937 random_{7};
};

/// Hands out cache pages in a scattered order, and the spans of growing sequences.
class Pages {
 public:
  explicit Pages(int count);
  int count() const { return count_; }
  int take();
  /// Moves `span` on to its next `length` tokens. Pages that a group's window has left become -1.
  Span advance(Span& span, int length, const std::vector<CacheGroup>& groups = {{}});

 private:
  int count_;
  std::vector<int> free_;
};

}  // namespace plancha::test
