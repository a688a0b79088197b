#include "support.h"

// The parts are these files, of which empty ones are absent, and then a text.
void plancha::fuzz::test_input(std::string_view input) {
  const std::vector<std::string> names{"tokenizer.json",
                                       "tokenizer_config.json",
                                       "special_tokens_map.json",
                                       "added_tokens.json",
                                       "vocab.txt",
                                       "vocab.json",
                                       "merges.txt",
                                       "tekken.json"};
  const std::vector<std::string> parts = parts_of(input, names.size() + 1);
  Checkpoint checkpoint;
  for (size_t index = 0; index < names.size(); ++index) {
    if (!parts[index].empty()) checkpoint.implied_files[names[index]] = parts[index];
  }
  use_tokenizer(checkpoint, parts.back());
}
