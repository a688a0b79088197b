#pragma once

#include <string>
#include <string_view>

#include "backends/gpu/glsl/limits.h"

// What is worth keeping between runs for one GPU, driver and set of kernels. All of it can be made again, so
// a file that is missing, damaged or cannot be written is no error.
namespace plancha::glsl {

/// Empty if there is none.
std::string read_cache_file(const Limits& device, std::string_view kind);
void write_cache_file(const Limits& device, std::string_view kind, std::string_view content);

}  // namespace plancha::glsl
