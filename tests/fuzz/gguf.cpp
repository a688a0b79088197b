#include "models/files.h"
#include "support.h"

void plancha::fuzz::test_input(std::string_view input) {
  const GgufFile file = read_gguf(as_file(input));
  use_tensors(file.tensors);
  const Checkpoint stored{
      .config = file.metadata, .tensors = file.tensors, .vocabulary = read_gguf_vocabulary(file.metadata)};
  attempt([&] { use_tensors(models::from_gguf(stored).tensors); });
  use_tokenizer(stored, "<s> ab  Ba 12 é中\n\U0001F600 b</s>");
}
