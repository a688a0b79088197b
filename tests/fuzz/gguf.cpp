#include "checkpoint/gguf_model.h"
#include "support.h"

void plancha::fuzz::test_input(std::string_view input) {
  const GgufFile file = read_gguf(as_file(input));
  use_tensors(file.tensors);
  attempt([&] { use_tensors(from_gguf(file).tensors); });
  use_tokenizer(from_gguf(file, false), "<s> ab  Ba 12 é中\n\U0001F600 b</s>");
}
