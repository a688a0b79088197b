#include "text/chat/reply_parser.h"

#include <gmock/gmock.h>

#include <random>

namespace plancha::text {
namespace {

const ReplyFormat kQwen{
    .tools = ToolSyntax::kHermes, .reasoning_open = "<think>", .reasoning_close = "</think>"};
const ReplyFormat kLlama{.tools = ToolSyntax::kLlama};
const ReplyFormat kMistralList{.tools = ToolSyntax::kMistralList};
const ReplyFormat kMistralNamed{
    .tools = ToolSyntax::kMistralNamed, .reasoning_open = "[THINK]", .reasoning_close = "[/THINK]"};

/// "reasoning|content|name arguments|name arguments"
std::string parse_in_pieces(const ReplyFormat& format, std::string_view text, size_t step) {
  ReplyParser parser(format);
  Reply reply;
  for (size_t i = 0; i < text.size(); i += step) reply.append(parser.feed(text.substr(i, step)));
  reply.append(parser.finish());
  EXPECT_EQ(parser.tool_calls(), std::ssize(reply.tool_calls));
  std::string summary = reply.reasoning + "|" + reply.content;
  for (int index = 0; const ToolCall& call : reply.tool_calls) {
    EXPECT_EQ(call.index, index++);
    EXPECT_THAT(call.id, testing::MatchesRegex("[a-zA-Z0-9]{9}"));
    summary += "|" + call.name + " " + call.arguments;
  }
  return summary;
}

std::string parse(const ReplyFormat& format, std::string_view text) {
  const std::string whole = parse_in_pieces(format, text, text.size() + 1);
  for (const size_t step : {1, 2, 5}) EXPECT_EQ(parse_in_pieces(format, text, step), whole) << text;
  return whole;
}

TEST(ReplyParser, LeavesPlainTextAsItIs) {
  for (const ReplyFormat& format : {ReplyFormat{}, kQwen, kLlama, kMistralList, kMistralNamed}) {
    for (const std::string text :
         {"", " \n", " a <b> [c] {d}\n\n", "<thin", "x <think>y</think> <tool_", "[TOOL"}) {
      EXPECT_EQ(parse(format, text), "|" + text);
    }
  }
}

TEST(ReplyParser, PartsReasoningFromContent) {
  EXPECT_EQ(parse(kQwen, "\n<think>\na < b </th\n</think>\n\nSo. "), "a < b </th|So. ");
  EXPECT_EQ(parse(kQwen, "<think>\n\n</think>\n\nHi"), "|Hi");
  EXPECT_EQ(parse(kQwen, "<think>cut short </thi"), "cut short </thi|");
  EXPECT_EQ(parse(kQwen, R"(<think><tool_call>{"name": "f"}</think>no)"), R"(<tool_call>{"name": "f"}|no)");
  EXPECT_EQ(parse(kMistralNamed, "[THINK]a[/THINK]b"), "a|b");
  ReplyFormat opened = kQwen;
  opened.opening = "<think>";
  EXPECT_EQ(parse(opened, "a\n</think>\n\nb"), "a|b");
}

TEST(ReplyParser, ReadsHermesCalls) {
  EXPECT_EQ(parse(kQwen,
                  "<think>r</think>Wait.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": [1, {}]}}\n"
                  "</tool_call>\n<tool_call>\n{\"arguments\": {\"b\": 2}, \"name\": \"g\"}\n</tool_call>\n"),
            R"(r|Wait.|f {"a": [1, {}]}|g {"b": 2})");
  EXPECT_EQ(
      parse(kQwen, R"(<tool_call>{"name": "f", "arguments": {"s": "}\"</tool_call>\\"}}</tool_call> ok)"),
      R"(|ok|f {"s": "}\"</tool_call>\\"})");
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f"}</tool_call>)"), "||f {}");
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f", "arguments": "{\"a\": 1}"})"), R"(||f {"a": 1})");
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f", "arguments": {}</tool_call>ok)"), "|ok|f {}");
  EXPECT_EQ(parse(kQwen, R"(<tool_call>{"name": "f", "arguments": {"cut)"), R"(||f {"cut)");
}

TEST(ReplyParser, ReadsLlamaCalls) {
  EXPECT_EQ(parse(kLlama, R"({"name": "f", "parameters": {"a": 1}})"), R"(||f {"a": 1})");
  EXPECT_EQ(
      parse(
          kLlama,
          R"(<|python_tag|>{"type": "function", "name": "f", "parameters": {}}; {"name": "g", "parameters": {}})"),
      "||f {}|g {}");
}

TEST(ReplyParser, ReadsMistralCalls) {
  EXPECT_EQ(
      parse(kMistralList,
            R"([TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "x"}, {"name": "g", "arguments": {}}])"),
      "||f {}|g {}");
  EXPECT_EQ(parse(kMistralNamed, R"(Ok[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{})"),
            R"(|Ok|f {"a": 1}|g {})");
}

TEST(ReplyParser, WhatIsNoCallIsContent) {
  for (const std::string text :
       {"Use <tool_call> tags", "<tool_call>{oops}</tool_call>", R"(<tool_call>{"na)"}) {
    EXPECT_EQ(parse(kQwen, text), "|" + text);
  }
  for (const std::string text :
       {R"({"name": "Ada", "age": 3})", R"({"name": "Ada"})", R"(So {"name": "f", "parameters": {}})"}) {
    EXPECT_EQ(parse(kLlama, text), "|" + text);
  }
  EXPECT_EQ(parse(kMistralNamed, "[TOOL_CALLS]no name[ARGS]{}"), "|[TOOL_CALLS]no name[ARGS]{}");
}

TEST(ReplyParser, StreamsArgumentsAsTheyCome) {
  ReplyParser parser(kQwen);
  const Reply first = parser.feed(R"(<tool_call>{"name": "f", "arguments": {"a)"), second = parser.feed("bc");
  ASSERT_EQ(first.tool_calls.size() + second.tool_calls.size(), 2);
  EXPECT_EQ(first.tool_calls[0].name + first.tool_calls[0].arguments, R"(f{"a)");
  EXPECT_EQ(second.tool_calls[0].id + second.tool_calls[0].name + second.tool_calls[0].arguments, "bc");
}

TEST(ReplyParser, KeepsOneCallUnlessParallel) {
  EXPECT_EQ(parse({.tools = ToolSyntax::kMistralNamed, .parallel_calls = false},
                  "[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[ARGS]{}"),
            "||f {}");
}

TEST(ReplyParser, AnyCutGivesTheSameReply) {
  const std::vector<std::string> parts = {"<think>",
                                          "</think>",
                                          "<tool_call>",
                                          "</tool_call>",
                                          "[TOOL_CALLS]",
                                          "[ARGS]",
                                          R"({"name": "f")",
                                          R"(, "arguments": {)",
                                          "{",
                                          "}",
                                          "}",
                                          "[",
                                          "]",
                                          "<",
                                          "\"",
                                          "\\",
                                          ",",
                                          ";",
                                          "\n",
                                          "a"};
  std::mt19937 random(1);
  for (int round = 0; round < 1000; ++round) {
    std::string text;
    for (int i = 0; i < 12; ++i) text += parts[random() % parts.size()];
    for (const ReplyFormat& format : {kQwen, kLlama, kMistralList, kMistralNamed}) parse(format, text);
  }
}

}  // namespace
}  // namespace plancha::text
