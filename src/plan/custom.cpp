#include "plan/custom.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/strings.h"

namespace plancha {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<const CustomKernel>> kernels;
};

Registry& registry() {
  static Registry only;
  return only;
}

}  // namespace

void register_kernel(CustomKernel kernel) {
  for (std::string* source : {&kernel.glsl, &kernel.cuda}) *source = without_byte_order_mark(*source);
  if (kernel.name.empty()) fail(ErrorKind::kInvalidArgument, "a kernel needs a name");
  if (kernel.glsl.empty() && kernel.spirv.empty() && kernel.cuda.empty() && !kernel.cpu)
    fail(ErrorKind::kInvalidArgument, "kernel '{}' has no code", kernel.name);
  if (!kernel.glsl.empty() && !kernel.spirv.empty())
    fail(ErrorKind::kInvalidArgument, "kernel '{}' has both GLSL and SPIR-V: give one", kernel.name);
  const Custom op = custom_op(std::make_shared<const CustomKernel>(std::move(kernel)));
  const std::lock_guard lock(registry().mutex);
  registry().kernels[op.kernel->name] = op.kernel;
}

std::shared_ptr<const CustomKernel> registered_kernel(const std::string& name) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().kernels.find(name);
  return found == registry().kernels.end() ? nullptr : found->second;
}

std::shared_ptr<const CustomKernel> find_kernel(const std::string& name) {
  auto kernel = registered_kernel(name);
  if (!kernel) fail(ErrorKind::kInvalidArgument, "no kernel '{}' is registered in this process", name);
  return kernel;
}

Custom custom_op(std::shared_ptr<const CustomKernel> kernel, std::span<const float> parameters) {
  if (parameters.empty()) parameters = kernel->parameters;
  if (parameters.size() > kKernelParameters)
    fail(ErrorKind::kInvalidArgument, "kernel '{}' may have {} parameters, not {}", kernel->name,
         kKernelParameters, parameters.size());
  Custom op{std::move(kernel)};
  std::ranges::copy(parameters, op.parameters.begin());
  return op;
}

std::vector<const CustomKernel*> kernels_of(const Program& program) {
  std::vector<const CustomKernel*> kernels;
  for (const Plan& plan : program.plans)
    for (const Op& op : plan.ops)
      if (const auto* custom = std::get_if<Custom>(&op);
          custom && std::ranges::count(kernels, custom->kernel.get()) == 0)
        kernels.push_back(custom->kernel.get());
  return kernels;
}

int workgroups_in_row(const CustomKernel& kernel, int width) {
  return kernel.whole_rows ? 1 : std::min(ceil_div(width, kCustomThreads), 4096);
}

}  // namespace plancha
