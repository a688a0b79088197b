#pragma once

#include <array>
#include <memory>
#include <string>

#include "plancha/types.h"

// Users' own kernels. docs/extending.md shows how one is written in each language.
namespace plancha {

constexpr int kKernelInputs = 3, kKernelParameters = 8;

/// Row-major arrays of one shape. An input that was not given repeats `x`.
struct KernelCall {
  const float *x, *y, *z;
  float* result;
  int64_t rows, width;
  std::array<float, kKernelParameters> parameters;
};

/// Makes each row of its result from the same row of its inputs. It runs on the back ends that it has code
/// for.
struct CustomKernel {
  std::string name;
  std::string glsl;             // for Vulkan; glslc compiles it at first use
  std::vector<uint32_t> spirv;  // in place of that
  std::string cuda;             // NVRTC compiles it at first use
  /// In a model it runs on the model's own thread, so it must not call that model.
  std::function<void(const KernelCall&)> cpu;
  std::vector<float> parameters;  // the rest are 0
  bool whole_rows = false;        // on a GPU, one workgroup a row, so that its threads can work together
};

/// Lets LoadOptions, a config's activation and KernelRunner name the kernel. It replaces one of that name for
/// what is loaded from now on.
void register_kernel(CustomKernel kernel);

/// Runs registered kernels on arrays. Safe from several threads, which take turns.
class KernelRunner {
 public:
  /// With "auto", each kernel runs on the best device that it has code for.
  explicit KernelRunner(std::string device = "auto");

  /// One to three inputs of one shape. With no `parameters`, those that the kernel was registered with.
  Matrix run(const std::string& name, std::span<const Matrix> inputs,
             std::span<const float> parameters = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace plancha
