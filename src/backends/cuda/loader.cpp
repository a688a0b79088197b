#include "backends/cuda/module.h"
#include "base/error.h"
#include "base/os.h"

namespace plancha::cuda {
namespace {

struct Loaded {
  const Module* module = nullptr;
  std::string problem;
};

Loaded load() {
  if (std::string_view(PLANCHA_CUDA_MODULE).empty())
    return {.problem = "this Plancha was built without CUDA; NVIDIA's GPUs also work through vulkan"};
  if (!library_function("libcuda.so.1", "cuInit")) return {.problem = "NVIDIA's driver is not installed"};
  void* entry = library_function(PLANCHA_CUDA_MODULE, "plancha_cuda");
  if (!entry)
    return {.problem = formatted(
                "{} does not load: it, or the toolkit's libcublasLt.so.{} that it needs, is missing",
                PLANCHA_CUDA_MODULE, PLANCHA_CUDA_VERSION)};
  return {reinterpret_cast<const Module* (*)()>(entry)()};
}

const Loaded& loaded() {
  static const Loaded once = load();
  return once;
}

}  // namespace

Survey survey() { return loaded().module ? loaded().module->survey() : Survey{.problem = loaded().problem}; }

std::unique_ptr<Device> open(int index, const DeviceOptions& options) {
  if (!loaded().module) fail(ErrorKind::kNotFound, "no device cuda:{}: {}", index, loaded().problem);
  return loaded().module->open(index, options);
}

}  // namespace plancha::cuda
