#include "plancha/kernel.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "backends/devices.h"
#include "base/error.h"
#include "base/os.h"
#include "plan/custom.h"

namespace plancha {
namespace {

constexpr int64_t kStepFloats = 4 << 20, kMostStepRows = 1 << 15, kMostWidth = 1 << 26;

void check_shapes(std::span<const Matrix> inputs) {
  if (inputs.empty() || inputs.size() > kKernelInputs)
    fail(ErrorKind::kInvalidArgument, "a kernel takes 1 to {} inputs, not {}", kKernelInputs, inputs.size());
  const Matrix& first = inputs.front();
  if (first.columns < 0 || first.columns > kMostWidth)
    fail(ErrorKind::kInvalidArgument, "a kernel's rows have at most {} numbers, not {}", kMostWidth,
         first.columns);
  for (const Matrix& input : inputs)
    if (input.rows != first.rows || input.columns != first.columns ||
        std::ssize(input.values) != input.rows * input.columns)
      fail(ErrorKind::kInvalidArgument, "a kernel's inputs must all hold {} x {} numbers", first.rows,
           first.columns);
}

// Value 0 is the result, and the inputs follow.
Program program_of(Custom op, int inputs, int width) {
  Plan plan{.values = std::vector<ValueShape>(inputs + 1, {Rows::kTokens, width})};
  for (int input = 1; input <= inputs; ++input) plan.inputs.push_back(input);
  op.inputs = plan.inputs;
  op.out = 0;
  plan.ops.emplace_back(std::move(op));
  return {.plans = {std::move(plan)}};
}

}  // namespace

struct KernelRunner::State {
  struct Loaded {
    std::shared_ptr<const CustomKernel> kernel;
    std::unique_ptr<Device> device;
    std::tuple<size_t, int64_t, std::array<float, kKernelParameters>> call;  // inputs, width and parameters
    std::unique_ptr<Runner> runner;
  };
  std::string device;
  int process = process_id();
  std::mutex mutex;
  std::map<std::string, Loaded> loaded;
};

KernelRunner::KernelRunner(std::string device) : state_(std::make_shared<State>()) {
  state_->device = std::move(device);
}

Matrix KernelRunner::run(const std::string& name, std::span<const Matrix> inputs,
                         std::span<const float> parameters) const {
  check_shapes(inputs);
  const Custom op = custom_op(find_kernel(name), parameters);
  const int64_t rows = inputs.front().rows, width = inputs.front().columns;
  Matrix result{rows, width};
  if (inputs.front().values.empty()) return result;
  if (process_id() != state_->process)
    fail(ErrorKind::kUnsupported,
         "this runner was made before the process forked: make another in the child");

  const std::lock_guard lock(state_->mutex);
  // It is put back only after success, so a device that failed is opened again.
  State::Loaded loaded = std::move(state_->loaded[name]);
  const Program program = program_of(op, int(inputs.size()), int(width));
  if (loaded.kernel != op.kernel)
    loaded = {op.kernel, open_device(state_->device, suited_to(program, {})).device};
  if (const std::tuple call{inputs.size(), width, op.parameters}; !loaded.runner || call != loaded.call) {
    loaded.runner = loaded.device->load(program, Precision::kFloat32);
    loaded.call = call;
  }
  result.values.reserve(rows * width);
  const int64_t step = std::clamp<int64_t>(kStepFloats / width, 1, kMostStepRows);
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    Batch batch{.spans = {{0, int(count)}}, .tokens = Tokens(count), .wanted = {0}};
    for (const Matrix& input : inputs)
      batch.inputs.emplace_back(input.row(first).data(), input.row(first + count).data());
    loaded.runner->submit(std::move(batch));
    const std::vector<float> part = std::move(loaded.runner->wait().values.front());
    result.values.insert(result.values.end(), part.begin(), part.end());
  }
  state_->loaded[name] = std::move(loaded);
  return result;
}

}  // namespace plancha
