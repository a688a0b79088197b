#include "support.h"

// The first byte picks the tokenizer's class; the rest is a SentencePiece model.
void plancha::fuzz::test_input(std::string_view input) {
  const std::vector<std::string> classes{"PreTrained", "Llama", "Gemma", "T5", "XLMRoberta"};
  if (input.empty()) return;
  Checkpoint checkpoint;
  checkpoint.implied_files = {
      {"tokenizer.model", std::string(input.substr(1))},
      {"tokenizer_config.json", R"({"add_bos_token": true, "extra_ids": 2, "tokenizer_class": ")" +
                                    classes[uint8_t(input[0]) % classes.size()] + R"(Tokenizer"})"}};
  use_tokenizer(checkpoint, "<s> ab  Ba 1 é中\n[SEP]</s>");
}
