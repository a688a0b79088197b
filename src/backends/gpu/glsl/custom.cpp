#include "backends/gpu/glsl/custom.h"

#include <cstring>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/os.h"
#include "plan/custom.h"

namespace plancha::glsl {
namespace {

constexpr std::string_view kPreamble = R"(#version 460
#extension GL_EXT_buffer_reference : require
layout(local_size_x = THREADS) in;
layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(push_constant) uniform Arguments { Floats x, y, z, result; uint width, stride; float parameters[8]; };
#define START (gl_WorkGroupID.y * stride)
#define EACH(i) for (uint i = START + gl_GlobalInvocationID.x; i < START + width; i += gl_NumWorkGroups.x * THREADS)
#line 1
)";

std::vector<uint32_t> compile(const CustomKernel& kernel) {
  const bool is_whole = kernel.glsl.find("#version") != std::string::npos;
  const ProgramResult result = run_program({"glslc", "-fshader-stage=compute", "--target-env=vulkan1.2",
                                            formatted("-DTHREADS={}", kCustomThreads), "-o", "-", "-"},
                                           formatted("{}{}", is_whole ? "" : kPreamble, kernel.glsl));
  if (!result.succeeded)
    fail(ErrorKind::kInvalidArgument, "kernel '{}' does not compile: {}", kernel.name,
         result.errors.substr(0, result.errors.find_last_not_of('\n') + 1));
  std::vector<uint32_t> code(result.output.size() / 4);
  std::memcpy(code.data(), result.output.data(), 4 * code.size());
  return code;
}

// Drivers trust SPIR-V, so the likely mistakes are caught here: another kind of file, a cut one, and a shader
// that was written for other arguments.
void check_module(const std::string& name, std::span<const uint32_t> code) {
  constexpr uint32_t kMagic = 0x07230203, kVersion15 = 0x10500, kMain = 0x6e69616d;
  constexpr uint32_t kEntryPoint = 15, kFunctionEnd = 56, kDecorate = 71, kCompute = 5, kBinding = 33;
  const auto expect = [&](bool holds, std::string_view problem) {
    if (!holds) fail(ErrorKind::kInvalidArgument, "kernel '{}' {}", name, problem);
  };
  expect(code.size() > 5 && code[0] == kMagic, "is not SPIR-V");
  expect(code[1] <= kVersion15, "is newer than Vulkan 1.2's SPIR-V");
  bool has_main = false;
  uint32_t opcode = 0;
  for (code = code.subspan(5); !code.empty(); code = code.subspan(code[0] >> 16)) {
    const uint32_t words = code[0] >> 16;
    opcode = code[0] & 0xffff;
    expect(words != 0 && words <= code.size(), "has damaged SPIR-V");
    has_main |= opcode == kEntryPoint && words > 4 && code[1] == kCompute && code[3] == kMain && code[4] == 0;
    expect(opcode != kDecorate || words < 3 || code[2] != kBinding,
           "has a binding, but its arrays come as addresses in push constants");
  }
  expect(opcode == kFunctionEnd, "has damaged SPIR-V");
  expect(has_main, "has no compute shader named main");
}

}  // namespace

const std::vector<uint32_t>& spirv_of(const CustomKernel& kernel) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<std::string, std::vector<uint32_t>>, std::vector<uint32_t>>;
  if (kernel.glsl.empty() && kernel.spirv.empty())
    fail(ErrorKind::kUnsupported, "kernel '{}' has no GLSL or SPIR-V for Vulkan", kernel.name);
  const std::lock_guard lock(mutex);
  std::vector<uint32_t>& kept = known[{kernel.glsl, kernel.spirv}];
  if (kept.empty()) {
    std::vector<uint32_t> code = kernel.glsl.empty() ? kernel.spirv : compile(kernel);
    check_module(kernel.name, code);
    kept = std::move(code);
  }
  return kept;
}

}  // namespace plancha::glsl
