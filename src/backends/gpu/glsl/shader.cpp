#include "backends/gpu/glsl/shader.h"

#include <set>

namespace plancha::glsl {
namespace {

constexpr size_t kHeaderWords = 5;
enum Opcode {
  kName = 5,
  kMemberName = 6,
  kTypeInt = 21,
  kTypeFloat = 22,
  kTypeStruct = 30,
  kDecorate = 71,
  kMemberDecorate = 72
};
enum Decoration { kSpecId = 1, kOffset = 35 };

}  // namespace

// The specification orders names before decorations, and those before types.
Shader::Shader(std::span<const uint32_t> code) : code(code) {
  std::map<uint32_t, std::string> names, members;
  std::set<uint32_t> scalars;
  uint32_t block = 0;
  for (size_t at = kHeaderWords; at < code.size(); at += code[at] >> 16) {
    const auto operands = code.subspan(at + 1, (code[at] >> 16) - 1);
    const auto text = [&](size_t first) { return reinterpret_cast<const char*>(&operands[first]); };
    const uint32_t opcode = code[at] & 0xffff;
    if (opcode == kName && (names[operands[0]] = text(1)) == "Arguments") block = operands[0];
    if (opcode == kMemberName && operands[0] == block) members[operands[1]] = text(2);
    if (opcode == kDecorate && operands[1] == kSpecId) constants[names[operands[0]]] = operands[2];
    if (opcode == kMemberDecorate && operands[0] == block && operands[2] == kOffset)
      arguments[members[operands[1]]].offset = operands[3];
    if (opcode == kTypeInt || opcode == kTypeFloat) scalars.insert(operands[0]);
    if (opcode == kTypeStruct && operands[0] == block) {
      for (const auto& [index, name] : members)
        arguments[name].bytes = scalars.contains(operands[1 + index]) ? 4 : 8;
    }
  }
}

}  // namespace plancha::glsl
