#include "checkpoint/hub_name.h"

#include "support.h"

// The parts are a model's name and two of its repository's files.
void plancha::fuzz::test_input(std::string_view input) {
  const std::vector<std::string> parts = parts_of(input, 3);
  const HubName name = parse_hub_name(parts[0]);
  require(stays_inside(name.id) && stays_inside(name.revision.value_or("main")), "a name stays in the cache");
  const std::vector<std::string> models = gguf_models({parts[1], parts[2]});
  for (const std::string& file : matching_ggufs(models, name.quant))
    require(matching_ggufs(models, gguf_label(models, file)) == std::vector{file}, "a label names its file");
}
