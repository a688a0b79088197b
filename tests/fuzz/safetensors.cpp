#include "checkpoint/safetensors.h"

#include "support.h"

// An input that starts with a brace is a header and data, and gets the right length before it.
void plancha::fuzz::test_input(std::string_view input) {
  std::string file(input);
  if (input.starts_with('{')) {
    const std::vector<std::string> parts = parts_of(input, 2);
    const uint64_t size = parts[0].size();
    file = std::string(reinterpret_cast<const char*>(&size), sizeof size) + parts[0] + parts[1];
  }
  use_tensors(read_safetensors(as_file(file)));
}
