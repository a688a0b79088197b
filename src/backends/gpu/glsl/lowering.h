#pragma once

#include <functional>

#include "backends/gpu/glsl/launches.h"
#include "backends/gpu/glsl/settings.h"
#include "backends/gpu/planner.h"

// From a plan and the shape of a step to dispatches. Here ops are fused further, where that pays.
namespace plancha::glsl {

PageLayout page_layout(const Program& program, Precision precision);

/// All that is the same for every step of a loaded program.
struct Target {
  const Limits& device;
  Tier tier;
  Precision precision;
  Settings settings;
  const Program& program;
  const gpu::Weights& weights;
  std::function<Launch(const Problem&)> choose;
  gpu::Address sampled = 0;    // the tokens that the last step chose
  bool narrow_outputs = true;  // products may write f16 for the next one; a fault says when that overflows
  PageLayout page = page_layout(program, precision);

  bool has_fragments() const { return tier == Tier::kFragments && precision == Precision::kAuto; }
  bool takes_int8(const gpu::Layout& layout) const {
    return info(layout.format).has_integer_levels() && precision == Precision::kAuto && tier >= Tier::kInt8 &&
           device.has_dot;
  }
};

class Lowering : gpu::Planner {
 public:
  /// No dispatch is given much more than `most_work`, where it can be cut.
  Lowering(const Target& target, const gpu::StepShape& shape, const gpu::StepLayout& layout,
           double most_work);
  gpu::Schedule take() { return std::move(schedule_); }

 private:
  /// A matrix product's input, in the order that kernels/prepared.glsl describes.
  struct Prepared {
    int buffer;
    std::optional<int> row_scales;
  };

  void lower(const Embed& op);
  void lower(const Norm& op);
  void lower(const Map& op, bool bans = false);
  void lower(const Linear& op);
  void lower(const Route& op);
  void lower(const Experts& op);
  void lower(const RopeStore& op);
  void lower(const Attention& op);
  void lower(const Scan& op);
  void lower(const Select& op);
  void lower(const Sample& op);
  void lower(const Custom& op);
  void read_back(Value value, int64_t offset);

  // lower_linear.cpp
  static void bind_matrix(gpu::Dispatch& dispatch, const gpu::Matrix& matrix);
  void bind_norm(gpu::Dispatch& dispatch, const Norm* norm) const;
  Method method_for(Value input) const;
  Method method_with(Method method, const gpu::Matrix& matrix) const;
  int direct_order(Value value) const;
  bool needs_floats(Value value) const;
  Prepared prepared(Value value, const Problem& problem);
  void prepare(Value value, int item_weights);
  gpu::Dispatch& matvec(const Linear& op, const Problem& problem);
  gpu::Dispatch& matmul(const Linear& op, const Problem& problem);
  gpu::Dispatch& multiply(const Linear& op, const gpu::Product& product, const Problem& problem, bool is_up,
                          int order);
  void link_upcoming(gpu::Address weights, int64_t bytes);
  void cut_by_rows();

  // lower_experts.cpp
  Method method_for(const Experts& op) const;
  Problem problem_of(const Experts& op, const gpu::Stack& stack, int result_rows) const;
  /// The buffer with the op's pairs sorted into the problem's tiles.
  int lists_of(const Experts& op, const Problem& problem);
  gpu::Dispatch& multiply(const Experts& op, const Linear& linear, const gpu::Stack& stack,
                          const Problem& problem, bool is_up, int order);
  bool mixes_in_matvec(const Experts& op, const gpu::Layout& down) const;

  // lower_scan.cpp
  gpu::Dispatch& add_scan(const Scan& op, std::string_view kernel, int threads, int first_span);

  // lower_attention.cpp
  const RopeStore* plain_store_of(const Linear& linear);
  void bind_layer(gpu::Dispatch& dispatch, int layer, int heads) const;
  void bind_cache(gpu::Dispatch& dispatch, int layer, int heads, const RopeStore* rope);
  gpu::Dispatch& attend(const Attention& op, int order, int first_tile, int tiles, bool wide);
  void divide_keys(gpu::Dispatch& dispatch, const Attention& op, int tiles, int slices);

  gpu::Dispatch& add(std::string label, std::string_view kernel, int threads);
  /// Spreads `count` workgroups over x and y.
  void spread(gpu::Dispatch& dispatch, int64_t count) const;
  /// For a kernel that loops over a value's vectors.
  void sweep(gpu::Dispatch& dispatch, Value value) const;
  int plain(Value value);
  /// The buffer that a product or an attention writes its output to.
  int output(Value value, int order);

  const Target& target_;
  const Limits& device_;
  double most_work_;
  /// For each value, by the weights in an item of the matrix that reads it.
  std::vector<std::map<int, Prepared>> prepared_;
  std::map<std::array<int, 4>, int> lists_;  // by route, experts, those chosen, and a tile's tokens
  std::vector<int> cache_layers_;            // buffers that stand for them
  int sampled_;
  std::vector<size_t> last_matvecs_;
  const RopeStore* stored_ = nullptr;  // whose work the product before it has done
};

}  // namespace plancha::glsl
