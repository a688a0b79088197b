#include <array>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/reply.h"

namespace plancha::cli {

void run_generate(const Arguments& arguments) {
  const std::array prompts = {text_argument(*arguments.text)};
  const LLM llm(arguments.model, arguments.load);
  note_device(llm.model());
  print_only_reply(llm.stream(prompts, arguments.generate), arguments.json);
}

}  // namespace plancha::cli
