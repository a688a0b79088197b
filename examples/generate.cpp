// generate_cpp MODEL PROMPT: streams a continuation through the C++ API.
#include <iostream>
#include <plancha/plancha.hpp>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  try {
    const plancha::LLM llm(argv[1]);
    const std::vector<std::string> prompts = {argv[2]};
    plancha::Stream stream = llm.stream(prompts, {.max_new_tokens = 20, .temperature = 0});
    while (const auto piece = stream.next()) std::cout << piece->content << std::flush;
  } catch (const plancha::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
