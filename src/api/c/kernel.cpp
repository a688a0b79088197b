#include "api/c/boundary.h"
#include "api/c/options.h"

using namespace plancha;
using namespace plancha::c;

struct plancha_runner : KernelRunner {};

plancha_status plancha_register_kernel(const char* options, plancha_kernel_function cpu, void* user) {
  return guard([&] {
    CustomKernel kernel = read_kernel(options);
    if (cpu) {
      kernel.cpu = [=](const KernelCall& it) {
        const plancha_kernel_call call{
            user, it.x, it.y, it.z, it.result, size_t(it.rows), size_t(it.width), it.parameters.data()};
        if (const char* problem = cpu(&call)) throw std::runtime_error(problem);
      };
    }
    register_kernel(std::move(kernel));
  });
}

plancha_status plancha_runner_new(const char* device, plancha_runner** runner) {
  return hand_out(runner, [&] { return KernelRunner(required(device, "device")); });
}

plancha_status plancha_run_kernel(const plancha_runner* runner, const char* name, const float* const* inputs,
                                  size_t count, size_t rows, size_t width, const float* parameters,
                                  size_t parameter_count, plancha_result** result) {
  return hand_out(result, [&] {
    size_t size = 0;
    if (__builtin_mul_overflow(rows, width, &size))
      fail(ErrorKind::kInvalidArgument, "{} rows of {} numbers are too many", rows, width);
    std::vector<Matrix> matrices;
    for (const float* input : list(inputs, count, "inputs")) {
      const std::span values = list(input, size, "an input");
      matrices.push_back({int64_t(rows), int64_t(width), {values.begin(), values.end()}});
    }
    plancha_result made;
    made.matrices.push_back(
        required(runner, "runner")
            ->run(required(name, "name"), matrices, list(parameters, parameter_count, "parameters")));
    return made;
  });
}

void plancha_runner_free(plancha_runner* runner) { delete runner; }
