#include <random>

#include "chat/support.h"

// That each family's calls are read as they are written is in syntax_test.cpp.
namespace plancha::text {
namespace {

TEST(ReplyParser, LeavesPlainTextAsItIs) {
  for (const char* source : {"", kQwen, kCoder, kLlama, kNemo, kMistral, kGemma, kLfm, kPhi, kFunctionary1}) {
    const auto format = format_of(source);
    for (const std::string text : {"", " \n", " a <b> [c] {d}\n\n", "<thin", "x <think>y</think> <tool_",
                                   "[TOOL", "```json\n{}\n```", "#include <functional>"})
      EXPECT_EQ(parse(format, text), "|" + text);
  }
  EXPECT_EQ(parse(format_of(kFunctionary2), "all\n>>> 1 + 1\n2"), "|>>> 1 + 1\n2");
}

TEST(ReplyParser, PartsReasoningFromContent) {
  const auto qwen = format_of(kQwen, {kHello});
  EXPECT_EQ(parse(qwen, "\n<think>\na < b </th\n</think>\n\nSo. "), "a < b </th|So. ");
  EXPECT_EQ(parse(qwen, "<think>\n\n</think>\n\nHi"), "|Hi");
  EXPECT_EQ(parse(qwen, "<think>cut short </thi"), "cut short </thi|");
  EXPECT_EQ(parse(format_of("<think>\n"), "\na\n</think>\n\nb"), "a|b");
  EXPECT_EQ(parse(format_of(kMistral), "[THINK]a[/THINK]b"), "a|b");
  EXPECT_EQ(parse(format_of(kGemma), "<|channel>thought\nHm.<channel|>Yes."), "Hm.|Yes.");
  EXPECT_EQ(parse(format_of(kGranite), "<think>a</think><response>b</response>"), "a|b");
  EXPECT_TRUE(format_of(kGemma)->is_marker("<|channel>"));
  EXPECT_FALSE(format_of(kGemma)->is_marker("<turn|>"));
}

TEST(ReplyParser, ReadsHeadersWithNoToolsToo) {
  const auto harmony = format_of(kHarmony, {kHello}), muse = format_of(kMuse, {kHello});
  const std::string thought = "<|channel|>analysis<|message|>a<|end|><|start|>assistant";
  EXPECT_EQ(harmony->grammar, nullptr);
  EXPECT_EQ(parse(harmony, thought + "<|channel|>final<|message|>b"), "a|b");
  EXPECT_EQ(parse(harmony, thought + "<|channel|>fin"), "a|");
  EXPECT_EQ(parse(harmony, "<|channel|>analysis to=python code<|message|>1"), "|1");
  EXPECT_EQ(parse(muse, " to=self<|message|>a<|eom|><|start|>assistant to=user<|message|>b"), "a|b");
  EXPECT_EQ(parse(muse, "<|message|>b"), "|b");
}

TEST(ReplyParser, TakesLooseCallsThatNameAnOfferedTool) {
  const auto qwen = format_of(kQwen);
  const std::string call = R"({"name": "f", "arguments": {"n": 1}})",
                    other = R"({"name": "h", "arguments": {}})";
  for (const std::string& text :
       {call, "```json\n" + call + "\n```", "<tools>\n" + call + "\n</tools>", "```\n" + call})
    EXPECT_EQ(parse(qwen, text), R"(||f {"n": 1})");
  EXPECT_EQ(parse(qwen, "So:\n```json\n" + call + "\n```\n" + call), R"(|So:|f {"n": 1}|f {"n": 1})");
  EXPECT_EQ(parse(format_of(kCoder), "<function=g>\n</function>\n</tool_call>"), "||g {}");
  EXPECT_EQ(parse(format_of(kPhi), "functools[" + call + "]"), R"(||f {"n": 1})");
  for (const std::string& text : {other, "```json\n" + other + "\n```", "As in " + call})
    EXPECT_EQ(parse(qwen, text), "|" + text);
  EXPECT_EQ(parse(qwen, "<tool_call>" + other + "</tool_call>"), "||h {}");
}

TEST(ReplyParser, ACallWithinReasoningCountsOnlyIfThatIsNeverClosed) {
  const std::string call = R"(<tool_call>{"name": "g", "arguments": {}}</tool_call>)";
  EXPECT_EQ(parse(format_of(kQwen), "<think>So.\n" + call + "\n" + call), "So.||g {}|g {}");
  EXPECT_EQ(parse(format_of(kQwen), "<think>As " + call + "\n</think>No"), "As " + call + "|No");
}

TEST(ReplyParser, WhatIsNoCallIsContent) {
  for (const std::string text : {"Use <tool_call> tags", "<tool_call>{oops}</tool_call>",
                                 R"(<tool_call>{"na)", R"(<tool_call>{"arguments": {"a": 1}})"})
    EXPECT_EQ(parse(format_of(kQwen), text), "|" + text);
  for (const std::string text :
       {R"({"name": "f", "age": 3})", R"({"name": "f"})", R"(So {"name": "f", "parameters": {}})"})
    EXPECT_EQ(parse(format_of(kLlama), text), "|" + text);
  EXPECT_EQ(parse(format_of(kMistral), "[TOOL_CALLS]no name[ARGS]{}"), "|[TOOL_CALLS]no name[ARGS]{}");
}

TEST(ReplyParser, TakesABareValuesTypeFromItsSchema) {
  const auto format = format_of(kCoder);
  const auto read = [&](std::string_view key, std::string_view value) {
    return parse(
        format,
        formatted("<tool_call><function=f><parameter={}>{}</parameter></function></tool_call>", key, value));
  };
  EXPECT_EQ(read("s", "\n12\n"), R"(||f {"s": "12"})");
  EXPECT_EQ(read("s", "\n\n a\\</p>\n\n"), R"(||f {"s": "\n a\\</p>\n"})");
  EXPECT_EQ(read("s", ""), R"(||f {"s": ""})");
  EXPECT_EQ(read("n", "\n12\n"), R"(||f {"n": 12})");
  EXPECT_EQ(read("u", "7"), R"(||f {"u": 7})");
  EXPECT_EQ(read("u", "3"), R"(||f {"u": "3"})");
  EXPECT_EQ(read("u", "7 up"), R"(||f {"u": "7 up"})");
  EXPECT_EQ(read("o", "{'k': [None, '</parameter>']}"), R"(||f {"o": {"k": [null, "</parameter>"]}})");
}

TEST(ReplyParser, StreamsArgumentsAsTheyCome) {
  const std::map<std::string, std::string> starts{
      {kQwen, R"(<tool_call>{"name": "f", "arguments": {"s": "a)"},
      {kCoder, "<tool_call>\n<function=f>\n<parameter=s>\na"},
      {kLfm, "<|tool_call_start|>[f(s='a"},
      {kGemma, "<|tool_call>call:f{s: <|\"|>a"}};
  for (const auto& [source, start] : starts) {
    ReplyParser parser(format_of(source));
    const Reply first = parser.feed(start), second = parser.feed("bc");
    ASSERT_EQ(first.tool_calls.size() + second.tool_calls.size(), 2);
    EXPECT_EQ(first.tool_calls[0].name + first.tool_calls[0].arguments, R"(f{"s": "a)");
    EXPECT_EQ(second.tool_calls[0].id + second.tool_calls[0].name + second.tool_calls[0].arguments, "bc");
    EXPECT_TRUE(parser.finish().empty());
  }
}

TEST(ReplyParser, KeepsOneCallUnlessParallel) {
  EXPECT_EQ(parse(format_of(kMistral, {.messages = kHello, .tools = kTools, .parallel_tool_calls = false}),
                  "[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[ARGS]{}"),
            "||f {}");
}

TEST(ReplyParser, AnyCutGivesTheSameReply) {
  std::mt19937 random(1);
  for (const char* source : {kQwen, kCoder, kLlama, kNemo, kGemma, kHarmony, kMuse, kLfm}) {
    const auto format = format_of(source);
    std::vector<std::string> parts{
        "{", "}", "(", ")", "\"", "'", "\\", ",", "\n", "a", "<parameter=u>", "</parameter>"};
    for (const Section& section : format->layout.sections) {
      for (const Exit& exit : section.exits) {
        std::string& text = parts.emplace_back(replace_all(exit.pattern, "$", "f"));
        std::erase_if(text, [](char sign) { return std::string_view("~!()").contains(sign); });
        if (const size_t at = text.find('@'); at != text.npos) {
          const std::string end = text.substr(at + 1);
          text.resize(at);
          parts.push_back(end);
        }
      }
    }
    for (int round = 0; round < 60; ++round) {
      std::string text;
      for (int i = 0; i < 10; ++i) text += parts[random() % parts.size()];
      parse(format, text);
    }
  }
}

}  // namespace
}  // namespace plancha::text
