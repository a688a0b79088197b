#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace plancha::glsl {

/// The kernels of this build, as SPIR-V.
const std::map<std::string_view, std::span<const uint32_t>>& embedded_shaders();

/// A SPIR-V module's constants and arguments by their names in the source, so that the host keeps no copy
/// of their numbers and offsets.
struct Shader {
  explicit Shader(std::span<const uint32_t> code);

  struct Argument {
    uint32_t offset, bytes;
  };
  std::span<const uint32_t> code;
  std::map<std::string, uint32_t, std::less<>> constants;
  std::map<std::string, Argument, std::less<>> arguments;
};

}  // namespace plancha::glsl
