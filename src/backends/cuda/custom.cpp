#include "backends/cuda/custom.h"

#include <cuda.h>
#include <nvrtc.h>

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/os.h"
#include "plan/custom.h"

namespace plancha::cuda {
namespace {

constexpr int kMostGridRows = 65535;
constexpr std::string_view kPreamble = R"(
struct Arguments { const float *x, *y, *z; float* result; int width, stride; float parameters[8]; };
#define INFINITY __int_as_float(0x7f800000)
#define START (blockIdx.y * in.stride)
#define EACH(i) for (unsigned i = START + blockIdx.x * THREADS + threadIdx.x; i < START + in.width; i += gridDim.x * THREADS)
#define KERNEL extern "C" __global__ void kernel(Arguments in)
#line 1
)";

// NVRTC is large and few need it, so it is opened here and not linked.
template <class Function>
Function* find(const std::string& library, const char* name) {
  void* function = library_function(library.c_str(), name);
  if (!function) fail(ErrorKind::kNotFound, "custom CUDA kernels need {}, which does not load", library);
  return reinterpret_cast<Function*>(function);
}
#define NVRTC(name) find<decltype(name)>(formatted("libnvrtc.so.{}", CUDART_VERSION / 1000), #name)
#define DRIVER(name) find<decltype(name)>("libcuda.so.1", #name)

std::string compile(const CustomKernel& kernel, int architecture) {
  const std::string source = std::string(kPreamble) + kernel.cuda;
  nvrtcProgram program = nullptr;
  if (NVRTC(nvrtcCreateProgram)(&program, source.c_str(), "kernel", 0, nullptr, nullptr) != NVRTC_SUCCESS)
    fail(ErrorKind::kOutOfMemory, "NVRTC cannot take kernel '{}'", kernel.name);
  const std::string target = formatted("-arch=sm_{}", architecture),
                    threads = formatted("-DTHREADS={}", kCustomThreads);
  const std::array options = {target.c_str(), threads.c_str()};
  const bool compiled = NVRTC(nvrtcCompileProgram)(program, options.size(), options.data()) == NVRTC_SUCCESS;
  size_t bytes = 0;
  (compiled ? NVRTC(nvrtcGetCUBINSize) : NVRTC(nvrtcGetProgramLogSize))(program, &bytes);
  std::string made(bytes, '\0');
  (compiled ? NVRTC(nvrtcGetCUBIN) : NVRTC(nvrtcGetProgramLog))(program, made.data());
  NVRTC(nvrtcDestroyProgram)(&program);
  if (!compiled)
    fail(ErrorKind::kInvalidArgument, "kernel '{}' does not compile: {}", kernel.name,
         made.substr(0, made.find_last_not_of(std::string_view("\n\0", 2)) + 1));
  return made;
}

}  // namespace

void* function_of(const Card& card, const CustomKernel& kernel) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<int, std::string>, CUkernel>;
  if (kernel.cuda.empty()) fail(ErrorKind::kUnsupported, "kernel '{}' has no CUDA source", kernel.name);
  const std::lock_guard lock(mutex);
  CUkernel& function = known[{card.capability, kernel.cuda}];
  if (function) return function;
  CUlibrary library = nullptr;
  const std::string code = compile(kernel, card.capability);
  check(
      cudaError_t(DRIVER(cuLibraryLoadData)(&library, code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0)),
      "loading a custom kernel");
  if (DRIVER(cuLibraryGetKernel)(&function, library, "kernel") != CUDA_SUCCESS)
    fail(ErrorKind::kInvalidArgument, "kernel '{}' does not define KERNEL {{ ... }}", kernel.name);
  return function;
}

void launch(Stream& stream, const CustomKernel& kernel, int rows, CustomArguments arguments) {
  static auto* const start = DRIVER(cuLaunchKernel);
  auto* function = static_cast<CUfunction>(function_of(stream.card, kernel));
  for (; rows > 0; rows -= kMostGridRows) {
    void* only = &arguments;
    check(
        cudaError_t(start(function, workgroups_in_row(kernel, arguments.width), std::min(rows, kMostGridRows),
                          1, kCustomThreads, 1, 1, 0, stream.handle, &only, nullptr)),
        "launching a custom kernel");
    const int64_t floats = int64_t(kMostGridRows) * arguments.stride;
    arguments.x += floats, arguments.y += floats, arguments.z += floats, arguments.result += floats;
  }
  stream.chained = false;
}

}  // namespace plancha::cuda
