#include "chat/support.h"

namespace plancha::text {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

const std::string kHistory =
    R"([{"role": "assistant", "content": null, "tool_calls": [{"id": "call_0123456789",
    "function": {"name": "add", "arguments": "{\"a\": 1}"}}]}, {"role": "tool", "tool_call_id": "7", "content": "2"}])";

// Each prints its inputs, and has in a comment the marks by which a family is known.
const std::string kPlain = "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}";
const std::string kDump = "{# tool_calls #}{{ messages | tojson }} {{ tools | length if tools }}",
                  kHermes = kQwen + kDump;

TEST(ChatTemplate, BringsOpenAiShapesToThoseOfTemplates) {
  const Conversation parts{
      R"([{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
      {"role": "assistant", "content": "c", "reasoning": "d", "tool_calls": [], "refusal": null}])"};
  EXPECT_EQ(template_of(kHermes).prepare(parts).text,
            R"([{"role": "system", "content": "a\nb"}, {"thinking": "d", "role": "assistant", )"
            R"("content": "c", "reasoning": "d", "reasoning_content": "d"}] )");
  EXPECT_THAT(template_of(kHermes).prepare({kHistory}).text,
              HasSubstr(R"("arguments": {"a": 1}}}], "content": "")"));
  EXPECT_THAT(template_of(kMistral + kDump).prepare({kHistory}).text,
              testing::AllOf(HasSubstr(R"("123456789")"), HasSubstr(R"("000000007")")));
}

TEST(ChatTemplate, ShowsImagesAsPartsOrElseAsTheirMarker) {
  const Conversation pictured{R"([{"role": "user", "content": [{"type": "text", "text": "a"},
      {"type": "image_url", "image_url": {"url": "data:", "detail": "low"}}, {"type": "image"}, {"type": "text", "text": "b"}]},
      {"role": "assistant", "content": "c"}, {"role": "user", "content": [{"type": "image"}]}])"};
  const auto prepared = [&](const std::string& source) {
    return template_of(source).prepare(pictured, {.image_marker = "<i>"});
  };
  EXPECT_EQ(prepared(kPlain).text, "[user: a<i><i>b][assistant: c][user: <i>]");
  const ChatPrompt prompt = prepared(
      "{% for m in messages %}{% for p in m.content %}({{ '<i>' if p.type == 'image' else p.text }}){% "
      "endfor %}"
      "{% endfor %}");
  EXPECT_EQ(prompt.text, "(a)(<i>)(<i>)(b)(c)(<i>)");
  ASSERT_EQ(prompt.images.size(), 3);
  EXPECT_TRUE(prompt.images[0].url == "data:" && prompt.images[0].low_detail);
  EXPECT_EQ(prompt.images[1].given, 0);
  EXPECT_EQ(prompt.images[2].given, 1);
}

TEST(ChatTemplate, NamesTheFieldThatIsWrong) {
  const auto refuses = [](const Conversation& conversation, const char* cause) {
    EXPECT_THAT([&] { template_of(kPlain).prepare(conversation); }, ThrowsMessage<Error>(HasSubstr(cause)));
  };
  refuses({"[]"}, "at least one");
  refuses({"[{"}, "invalid JSON in 'messages'");
  refuses({"[\"\xff\"]"}, "UTF-8");
  refuses({"{}"}, "must be a list");
  refuses({R"([{"content": "a"}])"}, "'messages[0].role'");
  refuses({R"([{"role": "user", "content": 1}])"}, "'messages[0].content'");
  refuses({R"([{"role": "user", "content": [{"type": "video"}]}])"}, "'video'; only text");
  refuses({R"([{"role": "user", "content": [{"type": "image_url"}]}])"}, "needs a data URL");
  refuses({R"([{"role": "system", "content": [{"type": "image"}]}])"}, "only a user or a tool");
  refuses({R"([{"role": "assistant", "tool_calls": [{}]}])"}, "'messages[0].tool_calls[0].function'");
  refuses({kHello, "[1]"}, "'tools[0]'");
  refuses({kHello, kTools, "", "other"}, "'other'");
  refuses({kHello, "", "", "required"}, "'required'");
  EXPECT_THAT([] { ChatTemplate({}, {}).prepare({kHello}); },
              ThrowsMessage<Error>(HasSubstr("no chat template")));
}

TEST(ChatTemplate, OffersToolsOnlyWhereTheyMayBeCalled) {
  EXPECT_EQ(template_of(kHermes).prepare({kHello, kTools}).layout.tools.size(), 2);
  const ChatPrompt none = template_of(kHermes).prepare({kHello, kTools, "", "none"});
  EXPECT_TRUE(none.layout.tools.empty());
  EXPECT_EQ(none.text, kHello + " ");
  const ChatTemplate both({{"default", kPlain}, {"tool_use", kHermes}}, {});
  EXPECT_EQ(both.prepare({kHello}).text + both.prepare({kHello, kTools}).text, "[user: Hi]" + kHello + " 2");
}

TEST(ChatTemplate, DescribesToolsWhereTheTemplateHasNone) {
  const ChatPrompt prompt = template_of(kPlain).prepare({kHistory, kTools});
  EXPECT_THAT(prompt.text,
              testing::StartsWith("[system: These functions are available:\n<tools>\n{\"type\""));
  EXPECT_THAT(prompt.text,
              testing::EndsWith("[assistant: <tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n"
                                "</tool_call>][user: <tool_response>\n2\n</tool_response>]"));
}

TEST(ChatTemplate, ReasonsUnderASchemaAloneOnlyIfAsked) {
  const ChatTemplate always = template_of("<think>\n\n"),
                     optional = template_of("{{ '<think></think>' if enable_thinking is false }}");
  const std::string thinks = R"({"enable_thinking": true})", does_not = R"({"enable_thinking": false})";
  EXPECT_EQ(always.prepare({kHello}, {.constrained = true}).text, "<think>\n\n</think>\n\n");
  EXPECT_EQ(always.prepare({kHello, kTools, does_not, "f"}).text, "<think>\n\n</think>\n\n");
  EXPECT_EQ(always.prepare({kHello, kTools, "", "f"}).text, "<think>\n");
  EXPECT_EQ(optional.prepare({kHello}).text, "");
  EXPECT_EQ(optional.prepare({kHello}, {.constrained = true}).text, "<think></think>");
  EXPECT_EQ(parse(format_of("<think>", {kHello, "", thinks}, compile_regex("b")), "a</think>\n\nb"), "a|b");
}

TEST(ChatTemplate, GoesOnFromAMessageThatIsUnfinished) {
  const auto continued = [](const char* source, std::string_view start, std::string_view rest) {
    const std::string messages = formatted(R"([{{"role": "assistant", "content": "{}"}}])", start);
    return parse(
        format_of(source + kPlain, {.messages = messages, .tools = kTools, .continue_final_message = true}),
        rest);
  };
  EXPECT_EQ(continued(kCoder, "So", " <think>"), "| <think>");
  EXPECT_EQ(continued(kCoder, "<think>So", "a</think>b"), "a|b");
  EXPECT_EQ(continued(kHarmony, "So", " to be"), "| to be");
}

const std::string kTwoCalls = R"([{"role": "assistant", "content": "c", "reasoning": "r", "tool_calls": [
    {"id": "1", "function": {"name": "f", "arguments": "{\"s\": \"é\", \"b\": true}"}},
    {"id": "2", "function": {"name": "g", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "2", "content": "G"}, {"role": "tool", "tool_call_id": "1", "content": "F"}])";

TEST(ChatTemplate, TakesBackWhateverAReplyMayHold) {
  const std::string list =
      "{% for m in messages %}[{{ m.thinking }}/{{ m.content }}"
      "{% for c in m.tool_calls %}/{{ c.function.name }}{{ c.function.arguments }}{% endfor %}]{% endfor %}";
  EXPECT_EQ(template_of(kLlama + list).prepare({kTwoCalls}).text,
            "[r/c/f{'s': 'é', 'b': True}][/F][//g{}][/G]");
  EXPECT_EQ(template_of(kHarmony + list).prepare({kTwoCalls}).text,
            "[r\n\nc//f{'s': 'é', 'b': True}][/F][//g{}][/G]");
  EXPECT_EQ(template_of(kFunctionary2 + list).prepare({kTwoCalls}).text,
            R"([r/c/f{"s": "é", "b": true}/g{}][/G][/F])");
  const std::string cut =
      R"([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"s"}}]}])";
  EXPECT_EQ(template_of(kCoder + list).prepare({cut}).text, R"([//f{'arguments': '{"s'}])");
}

TEST(ChatTemplate, WritesPastCallsWhereTheTemplateDoesNot) {
  for (const char* source : {kLfm, kGranite, kPhi, kQwen}) {
    const std::string text =
        template_of(source + std::string("{{ messages[0].content }}")).prepare({kTwoCalls}).text;
    EXPECT_EQ(parse(format_of(source), text), R"(|c|f {"s": "é", "b": true}|g {})") << text;
  }
  EXPECT_THAT(template_of(kPhi + std::string("{{ messages[0].role ~ messages[0].tools }}"))
                  .prepare({kHello, kTools})
                  .text,
              testing::StartsWith(R"(system[{"name": "g"}, {"name": "f")"));
}

TEST(ChatTemplate, DescribesToolsToTheUserWhereThereIsNoSystemRole) {
  const std::string refusing = "{{ raise_exception('no') if messages[0].role == 'system' }}" + kPlain;
  const std::string text = template_of(refusing).prepare({kHello, kTools}).text;
  EXPECT_THAT(text, testing::StartsWith("[user: These functions are available"));
  EXPECT_THAT(text, testing::EndsWith("</tool_call>\n\nHi]"));
  EXPECT_THAT(template_of(refusing).prepare({kHistory, kTools}).text, testing::StartsWith("[user: These"));
}

TEST(ChatTemplate, QuotesSystemMessagesUnlessTheyAreTrusted) {
  const Quote quote = [](std::string_view text) { return std::string(text == "<s>" ? "quoted" : text); };
  const Conversation conversation{
      R"([{"role": "system", "content": "<s>"}, {"role": "user", "content": "<s>"}])"};
  EXPECT_EQ(template_of(kPlain).prepare(conversation, {.quote = quote}).text,
            "[system: quoted][user: quoted]");
  EXPECT_EQ(template_of(kPlain).prepare(conversation, {.quote = quote, .trust_system = true}).text,
            "[system: <s>][user: quoted]");
}

TEST(ChatTemplate, StopsAtItsLimits) {
  const auto stops = [](const std::string& source, const char* cause) {
    EXPECT_THAT([&] { template_of(source).render({kHello}, true); }, ThrowsMessage<Error>(HasSubstr(cause)))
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
