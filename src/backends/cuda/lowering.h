#pragma once

#include "backends/cuda/blas.h"
#include "backends/cuda/expert_kernels.h"
#include "backends/gpu/planner.h"

// From a plan and the shape of a step to launches. A product of several rows leaves bare sums, and the kernel
// that reads them adds bias and residual; norms and activations run when their value is first needed.
namespace plancha::cuda {

/// All that is the same for every step of a loaded program.
struct Target {
  Card card;
  Precision precision;
  const Program& program;
  const gpu::Weights& weights;
  Control* control;
  std::vector<Cache> caches;
  const PageLayout& page;
  bool narrow = true;  // activations may be written as f16 unscaled; a fault says when that overflows
};

/// Where a step runs.
struct Run {
  Stream stream;
  Blas& blas;
  const std::vector<gpu::Region>& buffers;  // as they were arranged
  std::byte *arena, *tables, *upload, *results;
  std::function<void(std::string)> stamp;  // called with each launch's label, if set
  std::function<void()> pause;             // at the end of each leg but the last
};

/// Each shape is lowered first without a Run, to arrange its buffers, and then with one, to launch.
class Lowering : gpu::Planner {
 public:
  Lowering(const Target& target, const gpu::StepShape& shape, const gpu::StepLayout& layout, Run* run);
  gpu::Schedule arranged();

 private:
  static constexpr int kAbsent = -1;
  /// A Source, with buffers for its addresses.
  struct Operand {
    int buffer;
    Source source;
    int row_scales = kAbsent, bias = kAbsent;
  };
  /// A value that is not finished.
  struct Sums {
    Operand operand;
    const Linear* op = nullptr;  // whose activation, gate and residual are still to come
    int up_offset = 0;
    bool interleaved = false;

    bool activates() const { return op && (op->gated || op->activation != Activation::kNone); }
    std::optional<Value> residual() const { return op ? op->residual : std::nullopt; }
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
  bool is_transient(const RopeStore& op) const;
  Heads heads_of(const Operand& source, int count, int cache_layer, const RopeStore* rope);

  // lower_linear.cpp
  static Matrix matrix_of(const gpu::Product& product);
  NormArguments arguments_of(const Norm* norm) const;
  /// A value as floats; as a matrix product's f16 input; and in whatever form needs no more launches.
  int plain(Value value);
  Operand halves(Value value);
  Operand any_form(Value value);
  /// Floats, and the RMS norm that their reader is still to do, if any.
  struct Unnormed {
    int buffer;
    const Norm* norm;
  };
  Unnormed unnormed(Value value);
  Operand new_halves(Value value);
  void finish(Value value, bool as_halves);
  void normalise(Value value, bool as_halves);
  bool matvec(const Linear& op, const Matrices& matrices);
  bool activated_matmul(const Linear& op, const Matrices& matrices);
  bool is_large(const Linear& op, const Matrices& matrices) const;
  /// Returns nothing if it has finished the value.
  std::optional<Operand> matmul(const Linear& op, const Matrices& matrices, int columns);
  Operand large_matmul(const Linear& op, const Matrices& matrices, int columns);

  // lower_experts.cpp
  /// A route that is not chosen yet.
  struct Logits {
    const Route* op;
    int buffer;
  };
  void score_route();
  Routing routing_of(Value route, int count, int chosen);
  void choose(Value route);
  bool routed_matvec(const Experts& op, const std::vector<gpu::Stack>& stacks);
  void grouped_matmul(const Experts& op, const std::vector<gpu::Stack>& stacks);

  /// These note that the next launch uses a buffer, so no other launch may come between.
  template <class T = float>
  T* reads(int buffer) {
    return static_cast<T*>(access(buffer, gpu::Dispatch::Access::kRead));
  }
  template <class T = float>
  T* writes(int buffer) {
    return static_cast<T*>(access(buffer, gpu::Dispatch::Access::kWrite));
  }
  void* access(int buffer, gpu::Dispatch::Access access);
  Source source(const Operand& operand);
  Sink sink(const Operand& operand) {
    return {writes(operand.buffer), operand.source.stride, operand.source.halves};
  }
  void emit(std::string_view name, int size, const auto& kernel) {
    if (run_) launch(run_->stream, kernel);
    launched(name, size);
  }
  void launched(std::string_view name, int size);
  void pause();
  bool narrows() const { return target_.precision == Precision::kAuto && target_.narrow; }

  const Target& target_;
  Run* run_;
  bool has_post_norms_;
  gpu::Dispatch next_;
  bool direct_ = false;  // the next attention finds its keys and values beside its queries
  std::vector<std::optional<Sums>> sums_;
  std::vector<std::optional<Operand>> halves_;
  std::map<Value, Logits> logits_;
  const Route* unscored_ = nullptr;  // whose router is still to run
  bool awaits_experts_ = false;      // a router has run, and its experts have not
  /// If the last launch admits the next only when all before it have ended, the one buffer that it writes.
  std::optional<int> unsettled_;
};

}  // namespace plancha::cuda
