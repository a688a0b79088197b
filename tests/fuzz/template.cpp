#include "text/chat/template.h"

#include "support.h"
#include "text/tokenizer/unicode.h"

// The parts are a template, messages, tools, a tool choice and a reply.
void plancha::fuzz::test_input(std::string_view input) {
  const std::vector<std::string> parts = parts_of(input, 5);
  const text::ChatTemplate chat({{"default", parts[0]}}, {{"bos_token", "<s>"}, {"eos_token", "</s>"}});
  const text::ChatPrompt prompt =
      chat.prepare({.messages = parts[1], .tools = parts[2], .tool_choice = parts[3]});
  if (!text::is_utf8(parts[4])) return;
  text::ReplyParser whole(prompt.format), streamed(prompt.format);
  Reply expected = whole.feed(parts[4]), joined;
  expected.append(whole.finish());
  for (size_t at = 0; at < parts[4].size(); at += text::character_size(parts[4][at])) {
    joined.append(streamed.feed(parts[4].substr(at, text::character_size(parts[4][at]))));
  }
  joined.append(streamed.finish());
  require(joined.content == expected.content && joined.reasoning == expected.reasoning &&
              joined.tool_calls.size() == expected.tool_calls.size(),
          "a reply parses alike however it is cut");
}
