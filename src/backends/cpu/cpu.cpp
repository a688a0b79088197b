#include "backends/cpu/cpu.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <tuple>
#include <utility>

#include "backends/cpu/step.h"
#include "base/error.h"
#include "base/strings.h"
#include "plan/arena.h"
#include "plan/custom.h"
#include "plan/early_select.h"

namespace plancha::cpu {
namespace {

constexpr int kMaxThreads = 1024;

using Clock = std::chrono::steady_clock;
double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// A step runs on the caller's thread and the pool's, within wait(). Were it to run in submit(), a caller
/// that queues a step ahead would get each result a step late.
class CpuRunner : public Runner {
 public:
  CpuRunner(const Program& program, Precision precision, const Kernels& kernels, int threads)
      : kernels_(kernels),
        plans_(program.plans),
        weights_(program, precision, kernels),
        cache_(program, precision),
        pool_(threads) {
    for (const Plan& plan : plans_) shortcuts_.push_back(select_early(plan));
  }

  int64_t page_bytes() const override { return cache_.page_bytes(); }
  int state_pages() const override { return cache_.state_pages(); }
  void grow_cache(int pages) override { cache_.grow(pages); }
  void submit(Batch batch) override { queued_.push_back(std::move(batch)); }

  StepResult wait() override {
    Batch batch = std::move(queued_.front());
    queued_.pop_front();
    pool_.revive();
    // A step that failed chose nothing, and the result of the one queued behind it is of no use.
    for (int32_t& token : batch.tokens)
      if (token < 0) token = size_t(-1 - token) < sampled_.size() ? sampled_[-1 - token] : 0;
    sampled_.clear();
    for (std::vector<float>& table : batch.rotations) table.resize(table.size() + kSlackFloats);
    for (const auto [from, to] : batch.page_copies)
      std::memmove(cache_.pages()[to], cache_.pages()[from], cache_.page_bytes());

    const std::optional<EarlySelect>& shortcut = shortcuts_[batch.plan];
    const Plan& plan = shortcut && shortcut->suits(batch) ? shortcut->plan : plans_[batch.plan];
    Step step{kernels_, pool_, weights_, cache_, scratch_, plan, batch, place_values(plan, batch)};
    for (size_t i = 0; i < plan.inputs.size(); ++i)
      std::ranges::copy(batch.inputs[i], step.values[plan.inputs[i]]);
    for (const Op& op : plan.ops) run(step, op);

    StepResult result{.choices = std::move(step.choices)};
    for (const Choice& choice : result.choices) sampled_.push_back(std::max(choice.chosen.token, 0));
    for (const Value value : batch.wanted)
      result.values.emplace_back(step.row(value, 0), step.row(value, step.rows(value)));
    return result;
  }

  std::vector<OpTime> profile(bool enabled) override {
    profiling_ = enabled;
    return std::exchange(times_, {});
  }

 private:
  /// All that the values' places depend on, which seldom changes while decoding.
  using ArenaShape = std::tuple<const Plan*, int, size_t, std::vector<Value>>;

  std::vector<float*> place_values(const Plan& plan, const Batch& batch) {
    ArenaShape shape = {&plan, batch.rows(), batch.outputs.size(), batch.wanted};
    if (shape != arena_shape_) {
      std::vector<Lifetime> lifetimes =
          value_lifetimes(plan, batch.rows(), int(batch.outputs.size()), batch.wanted);
      for (Lifetime& lifetime : lifetimes) lifetime.bytes += kSlackFloats * sizeof(float);
      arena_ = pack_arena(lifetimes, 64);
      arena_shape_ = std::move(shape);
    }
    std::byte* memory = values_.reserve(arena_.bytes);
    std::vector<float*> values;
    values.reserve(arena_.offsets.size());
    for (const int64_t offset : arena_.offsets) values.push_back(reinterpret_cast<float*>(memory + offset));
    return values;
  }

  void run(Step& step, const Op& op) {
    if (const std::optional<Value> out = writes(op); out && step.rows(*out) == 0) return;
    if (!profiling_) return std::visit(step, op);
    const Clock::time_point start = Clock::now();
    std::visit(step, op);
    const double seconds = seconds_since(start);
    const std::string name = describe_op(op);
    auto time = std::ranges::find(times_, name, &OpTime::name);
    if (time == times_.end()) time = times_.insert(time, {name});
    time->calls += 1;
    time->seconds += seconds;
  }

  std::string describe_op(const Op& op) const {
    std::string name(name_of(op));
    for (const Operand kind : {Operand::kMatrix, Operand::kStack}) {
      for (const Weight weight : operands(op, kind)) {
        const Matrix& matrix = weights_.matrix(weight);
        name += formatted(" {}x{} {}", matrix.outputs, matrix.inputs, info(matrix.format).name);
      }
    }
    return name;
  }

  const Kernels& kernels_;
  std::vector<Plan> plans_;
  std::vector<std::optional<EarlySelect>> shortcuts_;  // a plan each
  Weights weights_;
  Cache cache_;
  Pool pool_;
  Scratch values_, scratch_;
  Arena arena_;
  ArenaShape arena_shape_;
  std::deque<Batch> queued_;
  std::vector<int32_t> sampled_;  // by the latest step
  bool profiling_ = false;
  std::vector<OpTime> times_;
};

class CpuDevice : public Device {
 public:
  explicit CpuDevice(const DeviceOptions& options)
      : threads_(options.threads ? options.threads : usable_cores()), description_(describe()) {
    if (threads_ < 1 || threads_ > kMaxThreads)
      fail(ErrorKind::kInvalidArgument, "threads must be from 1 to {}, not {}", kMaxThreads, threads_);
    std::vector<std::string>& tiers = description_.tiers;
    const auto chosen = options.tier.empty() ? tiers.end() - 1 : std::ranges::find(tiers, options.tier);
    if (chosen == tiers.end())
      fail(ErrorKind::kInvalidArgument, "the CPU has no tier '{}', only {}", options.tier, join(tiers, ", "));
    tiers.erase(chosen + 1, tiers.end());
    description_.driver = formatted("{} threads", threads_);
  }

  const DeviceDescription& description() const override { return description_; }
  int64_t free_memory() const override { return available_memory(); }

  std::function<double()> bandwidth_probe() override {
    constexpr int64_t kPiece = 2 << 20;
    const int pieces = int(std::clamp<int64_t>(available_memory() / 2 / kPiece, 1, 512));  // beyond any cache
    const auto memory = std::make_shared<HostMemory>(pieces * kPiece, "measuring the bandwidth");
    const auto pool = std::make_shared<Pool>(threads_);
    pool->run(pieces, [&](int piece) { std::memset(memory->data() + piece * kPiece, 1, kPiece); });
    return [=, stream = kernels().stream] {
      std::array<double, 3> rates{};
      for (double& rate : rates) {
        const Clock::time_point start = Clock::now();
        pool->run(pieces, [&](int piece) { stream({memory->data() + piece * kPiece, kPiece}); });
        rate = double(memory->size()) / seconds_since(start);
      }
      std::ranges::sort(rates);
      return rates[1];  // a median, as the speeds that it is compared with are
    };
  }

  std::unique_ptr<Runner> load(const Program& program, Precision precision) override {
    for (const CustomKernel* kernel : kernels_of(program))
      if (!kernel->cpu)
        fail(ErrorKind::kUnsupported, "kernel '{}' has no function for the CPU", kernel->name);
    return std::make_unique<CpuRunner>(program, precision, kernels(), threads_);
  }

 private:
  const Kernels& kernels() const { return supported_kernels()[description_.tiers.size() - 1]; }

  int threads_;
  DeviceDescription description_;
};

}  // namespace

DeviceDescription describe() {
  DeviceDescription description{.id = "cpu",
                                .name = processor_name(),
                                .kind = DeviceKind::kCpu,
                                .driver = formatted("{} threads", usable_cores()),
                                .memory = available_memory()};
  for (const Kernels& kernels : supported_kernels()) description.tiers.emplace_back(kernels.tier);
  return description;
}

std::unique_ptr<Device> open(const DeviceOptions& options) { return std::make_unique<CpuDevice>(options); }

}  // namespace plancha::cpu
