#pragma once

#include <cstdint>
#include <functional>

namespace plancha {

/// Calls task(0) to task(count - 1) on threads started for the purpose, and rethrows the first failure.
/// For coarse work such as loading; kernels use the CPU back end's pool.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

}  // namespace plancha
