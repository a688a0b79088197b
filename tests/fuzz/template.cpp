#include "text/chat/template.h"

#include "drawing.h"
#include "support.h"
#include "text/chat/reply_parser.h"
#include "text/tokenizer/unicode.h"

namespace plancha::fuzz {
namespace {

void check_forced_call(const std::shared_ptr<const text::ReplyFormat>& format, std::string_view input) {
  const std::optional<std::string> drawn = draw_text(format->grammar, input);
  if (!drawn) return;
  text::ReplyParser parser(format);
  Reply reply = parser.feed(*drawn);
  reply.append(parser.finish());
  require(reply.tool_calls.size() == 1 && is_json(reply.tool_calls[0].arguments),
          "a forced call is read back");
}

}  // namespace
}  // namespace plancha::fuzz

// The parts are a template, messages, tools, a tool choice and a reply.
void plancha::fuzz::test_input(std::string_view input) {
  const std::vector<std::string> parts = parts_of(input, 5);
  const text::ChatTemplate chat({{"default", parts[0]}}, {{"bos_token", "<s>"}, {"eos_token", "</s>"}});
  const text::ChatPrompt prompt =
      chat.prepare({.messages = parts[1], .tools = parts[2], .tool_choice = parts[3]});
  const auto format = std::make_shared<text::ReplyFormat>(prompt.layout);
  if (!prompt.layout.is_free) check_forced_call(format, input);
  if (!text::is_utf8(parts[4])) return;
  text::ReplyParser whole(format), streamed(format);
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
