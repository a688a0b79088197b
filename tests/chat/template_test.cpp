#include "text/chat/template.h"

#include <gmock/gmock.h>

#include "plancha/error.h"

namespace plancha::text {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

const std::string kHello = R"([{"role": "user", "content": "Hi"}])";
const std::string kTools = R"([{"type": "function", "function": {"name": "now"}},
    {"type": "function", "function": {"name": "add", "parameters":
        {"properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}}}}])";
const std::string kHistory =
    R"([{"role": "assistant", "content": null, "tool_calls": [{"id": "call_0123456789",
    "function": {"name": "add", "arguments": "{\"a\": 1}"}}]}, {"role": "tool", "tool_call_id": "7", "content": "2"}])";

// Each prints its inputs, and has in a comment the marks by which a family is known.
const std::string kPlain = "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}";
const std::string kHermes =
    R"({# <tool_call> "arguments" #}{{ messages | tojson }} {{ tools | length if tools }})";
const std::string kLlamaTemplate = R"({# <|start_header_id|> "parameters": tools #})";
const std::string kMistral = "{# [TOOL_CALLS] tools #}{{ messages | tojson }}";

ChatTemplate make(const std::string& source) { return {{{"default", source}}, {}}; }

TEST(ChatTemplate, BringsOpenAiShapesToThoseOfTemplates) {
  const Conversation parts{
      R"([{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
      {"role": "assistant", "content": "c", "reasoning": "d", "tool_calls": [], "refusal": null}])"};
  EXPECT_EQ(make(kHermes).prepare(parts).text,
            R"([{"role": "system", "content": "a\nb"}, {"thinking": "d", "role": "assistant", )"
            R"("content": "c", "reasoning": "d", "reasoning_content": "d"}] )");
  EXPECT_THAT(make(kHermes).prepare({kHistory}).text,
              HasSubstr(R"("arguments": {"a": 1}}}], "content": "")"));
  EXPECT_THAT(make(kMistral).prepare({kHistory}).text,
              testing::AllOf(HasSubstr(R"("123456789")"), HasSubstr(R"("000000007")")));
}

TEST(ChatTemplate, NamesTheFieldThatIsWrong) {
  const auto refuses = [](const Conversation& conversation, const char* cause) {
    EXPECT_THAT([&] { make(kPlain).prepare(conversation); }, ThrowsMessage<Error>(HasSubstr(cause)));
  };
  refuses({"[]"}, "at least one");
  refuses({"[{"}, "invalid JSON in 'messages'");
  refuses({"[\"\xff\"]"}, "UTF-8");
  refuses({"{}"}, "must be a list");
  refuses({R"([{"content": "a"}])"}, "'messages[0].role'");
  refuses({R"([{"role": "user", "content": 1}])"}, "'messages[0].content'");
  refuses({R"([{"role": "user", "content": [{"type": "image_url"}]}])"}, "'image_url'; only text");
  refuses({R"([{"role": "assistant", "tool_calls": [{}]}])"}, "'messages[0].tool_calls[0].function'");
  refuses({kHello, "[1]"}, "'tools[0]'");
  refuses({kHello, kTools, "", "other"}, "'other'");
  refuses({kHello, "", "", "required"}, "'required'");
  EXPECT_THAT([] { ChatTemplate({}, {}).prepare({kHello}); },
              ThrowsMessage<Error>(HasSubstr("no chat template")));
}

TEST(ChatTemplate, DetectsTheToolSyntax) {
  EXPECT_EQ(make(kHermes).prepare({kHello, kTools}).format.tools, ToolSyntax::kHermes);
  EXPECT_EQ(make(kLlamaTemplate).prepare({kHello, kTools}).format.tools, ToolSyntax::kLlama);
  EXPECT_EQ(make(kMistral).prepare({kHello, kTools}).format.tools, ToolSyntax::kMistralList);
  EXPECT_EQ(make(kMistral + "[ARGS]").prepare({kHello, kTools}).format.tools, ToolSyntax::kMistralNamed);
  EXPECT_EQ(make(kHermes).prepare({kHello}).format.tools, ToolSyntax::kNone);
  const ChatPrompt none = make(kHermes).prepare({kHello, kTools, "", "none"});
  EXPECT_EQ(none.format.tools, ToolSyntax::kNone);
  EXPECT_EQ(none.text, kHello + " ");
  const ChatTemplate both({{"default", kPlain}, {"tool_use", kHermes}}, {});
  EXPECT_EQ(both.prepare({kHello}).text + both.prepare({kHello, kTools}).text, "[user: Hi]" + kHello + " 2");
}

TEST(ChatTemplate, DescribesToolsWhereTheTemplateHasNone) {
  const ChatPrompt prompt = make(kPlain).prepare({kHistory, kTools});
  EXPECT_EQ(prompt.format.tools, ToolSyntax::kHermes);
  EXPECT_THAT(prompt.text,
              testing::StartsWith("[system: These functions are available:\n<tools>\n{\"type\""));
  EXPECT_THAT(prompt.text,
              testing::EndsWith("[assistant: <tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n"
                                "</tool_call>][user: <tool_response>\n2\n</tool_response>]"));
}

TEST(ChatTemplate, OpensAForcedCallThatTheParserFinishes) {
  const auto finish = [](const std::string& source, const char* choice, std::string_view generated) {
    const ChatPrompt prompt = make(source).prepare({kHello, kTools, "", choice});
    EXPECT_TRUE(prompt.text.ends_with(prompt.format.opening));
    ReplyParser parser(prompt.format);
    Reply reply = parser.feed(generated);
    reply.append(parser.finish());
    EXPECT_EQ(reply.content + reply.tool_calls.at(0).name + reply.tool_calls.at(0).arguments, "add{}");
    return prompt.schema;
  };
  EXPECT_THAT(finish(kHermes, "required", R"({"name": "add", "arguments": {}})"),
              testing::AllOf(HasSubstr("now"), HasSubstr(R"("#/anyOf/1/properties/arguments/$defs/n")")));
  EXPECT_THAT(finish(kLlamaTemplate, "add", R"({"name": "add", "parameters": {}})"),
              testing::Not(HasSubstr("now")));
  finish(kMistral, "add", R"({"name": "add", "arguments": {}})");
  finish(kMistral + "[ARGS]", "required", R"({"name": "add", "arguments": {}})");
  EXPECT_THAT(finish(kMistral + "[ARGS]", "add", "{}"), HasSubstr(R"("#/$defs/n")"));
}

TEST(ChatTemplate, LeavesNoReasoningOpenUnderASchema) {
  const ChatTemplate always = make("<think>\n\n"),
                     optional = make("{{ '<think></think>' if enable_thinking is false }}");
  EXPECT_EQ(always.prepare({kHello}).format.opening, "<think>");
  EXPECT_EQ(always.prepare({kHello}, {.constrained = true}).text, "<think>\n\n</think>\n\n");
  EXPECT_EQ(always.prepare({kHello}, {.constrained = true}).format.opening, "");
  EXPECT_EQ(optional.prepare({kHello}).text, "");
  EXPECT_EQ(optional.prepare({kHello}, {.constrained = true}).text, "<think></think>");
}

TEST(ChatTemplate, DescribesToolsToTheUserWhereThereIsNoSystemRole) {
  const std::string refusing = "{{ raise_exception('no') if messages[0].role == 'system' }}" + kPlain;
  const std::string text = make(refusing).prepare({kHello, kTools}).text;
  EXPECT_THAT(text, testing::StartsWith("[user: These functions are available"));
  EXPECT_THAT(text, testing::EndsWith("</tool_call>\n\nHi]"));
}

TEST(ChatTemplate, PartsReasoningThatComesInAChannel) {
  const ReplyFormat format = make("{# <|channel>thought #}").prepare({kHello}).format;
  EXPECT_TRUE(format.is_marker("<|channel>") && format.is_marker("<channel|>"));
  const Reply reply = ReplyParser(format).feed("<|channel>thought\nHm.<channel|>Yes.");
  EXPECT_EQ(reply.reasoning + "|" + reply.content, "Hm.|Yes.");
}

TEST(ChatTemplate, QuotesSystemMessagesUnlessTheyAreTrusted) {
  const Quote quote = [](std::string_view text) { return std::string(text == "<s>" ? "quoted" : text); };
  const Conversation conversation{
      R"([{"role": "system", "content": "<s>"}, {"role": "user", "content": "<s>"}])"};
  EXPECT_EQ(make(kPlain).prepare(conversation, {.quote = quote}).text, "[system: quoted][user: quoted]");
  EXPECT_EQ(make(kPlain).prepare(conversation, {.quote = quote, .trust_system = true}).text,
            "[system: <s>][user: quoted]");
}

TEST(ChatTemplate, StopsAtItsLimits) {
  const auto stops = [](const std::string& source, const char* cause) {
    EXPECT_THAT([&] { make(source).render({kHello}, true); }, ThrowsMessage<Error>(HasSubstr(cause)))
        << source.substr(0, 200);
  };
  const auto repeat = [](const std::string& start, const std::string& step) {
    return "{% set ns = namespace(x=" + start + ") %}{% for i in range(60) %}{% set ns.x = " + step +
           " %}{% endfor %}";
  };
  const auto times = [](const std::string& part, int count) {
    std::string text;
    while (count-- > 0) text += part;
    return text;
  };
  stops("{% set r = range(99999) %}{% for a in r %}{{ r | list | length }}{% endfor %}", "steps");
  stops(repeat("[]", "[ns.x, ns.x]") + "{{ ns.x }}", "limit");
  stops(repeat("'a'", "ns.x ~ ns.x"), "MiB of text");
  stops("{{ 'a' * 999999999999 }}", "MiB of text");
  stops("{% set s = 'a' * 1000 * 30000 %}{% for i in range(9) %}{{ s }}{% endfor %}", "MiB of text");
  stops("{% set s = 'a' * 1000 * 20000 %}" + repeat("[]", "ns.x + [s ~ i]"), "MiB of memory");
  stops(repeat("[]", "[[ns.x]]"), "nested");
  stops("{{ 2 ** 999999999999 }}", "63 bits");
  for (const char* part : {"(", "[", "-", "not ", "1+", "a."})
    stops("{{ " + times(part, 5000) + "b }}", "nested");
  stops(times("{% if 1 %}", 5000), "nested");
  stops(std::string(2 << 20, 'a'), "larger");
  stops("\xff", "UTF-8");
}

}  // namespace
}  // namespace plancha::text
