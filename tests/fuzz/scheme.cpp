#include "checkpoint/scheme.h"

#include "checkpoint/safetensors.h"
#include "support.h"

// An input is a config, a safetensors header and its data.
void plancha::fuzz::test_input(std::string_view input) {
  const std::vector<std::string> parts = parts_of(input, 3);
  const auto scheme = read_scheme(Config::parse(parts[0], "config.json"));
  if (!scheme) return;
  const uint64_t size = parts[1].size();
  const std::string file =
      std::string(reinterpret_cast<const char*>(&size), sizeof size) + parts[1] + parts[2];
  use_tensors(assemble(read_safetensors(as_file(file), true), *scheme, "the model"));
}
