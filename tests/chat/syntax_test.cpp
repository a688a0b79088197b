#include "chat/support.h"
#include "text/grammar/value_reader.h"

// The grammar and the parser together. That a finished call validates is tested in tests/python.
namespace plancha::text {
namespace {

const Tokenizer& marked_tokenizer() {
  static const Tokenizer instance = [] {
    GgufVocabulary vocabulary = byte_vocabulary();
    for (const char* token :
         {"<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", "<|\"|>", "<|channel|>",
          "<|message|>", "<|eom|>", "[TOOL_CALLS]", "[ARGS]", "</think>"}) {
      vocabulary.tokens.emplace_back(token);
      vocabulary.types.push_back(Type::kControl);
    }
    vocabulary.tokens[kEnd] = "<|stop|>";
    return tokenizer_of(vocabulary);
  }();
  return instance;
}

/// Where a text leaves the grammar.
struct Outcome {
  GrammarMatcher matcher;
  bool taken = true, ever_held = false;

  bool may_end() { return taken && matcher.allows(kEnd); }
};

Outcome generate(const std::shared_ptr<const ReplyFormat>& format, std::string_view text) {
  static const auto index = index_tokens(marked_tokenizer(), marked_tokenizer().size());
  Outcome outcome{{format->grammar, index, {kEnd}}};
  bool was_idle = false;
  for (const int32_t token : marked_tokenizer().encode(text).ids) {
    const bool idle = outcome.matcher.idle(), masked = !outcome.matcher.allowed().empty();
    EXPECT_FALSE(masked && (idle || was_idle)) << "a step that was queued ahead has no mask: " << text;
    was_idle = idle;
    outcome.ever_held |= masked;
    outcome.taken = outcome.matcher.allows(token);
    if (!outcome.taken) break;
    outcome.matcher.accept(token);
  }
  return outcome;
}

struct Family {
  const char* source;
  std::string thought, call, then;  // `call` holds the number 12, and `then` adds one to g
  std::string arguments, end;
};

const std::string kJson = R"({"n": 12, "s": "a'\"\n", "b": false, "o": {"k": [null]}})";
const std::string kObjectOfF = R"({"name": "f", "arguments": )" + kJson + "}",
                  kObjectOfG = R"({"name": "g", "arguments": {}})";

const std::vector<Family> kFamilies{
    {kQwen, "<think>\nr\n</think>\n\n", "<tool_call>\n" + kObjectOfF + "\n</tool_call>",
     "\n<tool_call>\n{\"arguments\": {}, \"name\": \"g\"}\n</tool_call>", kJson},
    {kCoder, "<think>\nr\n</think>\n\n",
     "<tool_call>\n<function=f>\n<parameter=n>\n12\n</parameter>\n<parameter=s>\na'\"\n\n</parameter>\n"
     "<parameter=b>\nFalse\n</parameter>\n<parameter=o>\n{\"k\": "
     "[null]}\n</parameter>\n</function>\n</tool_call>",
     "\n<tool_call>\n<function=g>\n</function>\n</tool_call>", kJson},
    {kGemma, "<|channel>thought\nr\n<channel|>",
     "<|tool_call>call:f{b:false,e:<|\"|>x<|\"|>,n:12,o:{a key:[None]},s:<|\"|>a'\"\n<|\"|>}<tool_call|>",
     "<|tool_call>call:g{}<tool_call|>", R"({"b":false,"e":"x","n":12,"o":{"a key":[null]},"s":"a'\"\n"})"},
    {kHarmony, "<|channel|>analysis<|message|>r<|end|><|start|>assistant",
     "<|channel|>commentary to=functions.f <|constrain|>json<|message|>" + kJson,
     "<|end|><|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}", kJson},
    {kMuse, " to=self<|message|>r<|eom|><|start|>assistant",
     " to=f<|message|><atem:function_calls>\n<atem:invoke name=\"f\">\n<atem:parameter name=\"s\">\na\n"
     "</atem:parameter>\n<atem:parameter "
     "name=\"n\">12</atem:parameter>\n</atem:invoke>\n</atem:function_calls>",
     "<|eom|><|start|>assistant to=g<|message|><atem:function_calls>\n<atem:invoke "
     "name=\"g\">\n</atem:invoke>\n"
     "</atem:function_calls>",
     R"({"s": "\na\n", "n": 12})"},
    {kLfm, "", "<|tool_call_start|>[f(n=12, s='a\\'\"\n', b=False, o={\"k\": [None]})", ", g()", kJson,
     "]<|tool_call_end|>"},
    {kGranite, "<think>r</think>", "<|tool_call|>[" + kObjectOfF, ", " + kObjectOfG, kJson, "]"},
    {kPhi, "", "<|tool_call|>[" + kObjectOfF, ", " + kObjectOfG, kJson, "]<|/tool_call|>"},
    {kFunctionary1, "", "<function=f>" + kJson + "</function>", "<function=g>{}</function>", kJson},
    {kFunctionary2, "", "f\n" + kJson, ">>>g\n{}", kJson},
    {kLlama, "", R"({"type": "function", "name": "f", "parameters": )" + kJson + "}",
     R"(; {"name": "g", "parameters": {}})", kJson},
    {kNemo, "", R"([TOOL_CALLS][{"name": "f", "arguments": )" + kJson + R"(, "id": "abc"})",
     ", " + kObjectOfG, kJson, "]"},
    {kMistral, "[THINK]r[/THINK]", "[TOOL_CALLS]f[ARGS]" + kJson, "[TOOL_CALLS]g[CALL_ID]abc[ARGS]{}",
     kJson}};

TEST(CallSyntax, WhatTheGrammarTakesTheParserReads) {
  for (const auto& [source, thought, call, then, arguments, end] : kFamilies) {
    SCOPED_TRACE(source);
    const std::string expected = (thought.empty() ? "||f " : "r||f ") + arguments;
    const auto free = format_of(source), forced = format_of(source, {kHello, kTools, "", "required"});
    EXPECT_TRUE(generate(free, thought + call + then + end).may_end());
    EXPECT_EQ(parse(free, thought + call + then + end), expected + "|g {}");
    Outcome one = generate(forced, thought + call + end);
    EXPECT_TRUE(one.taken && one.matcher.finished());
    EXPECT_EQ(parse(forced, thought + call + end), expected);
    EXPECT_FALSE(generate(forced, thought).may_end());
    EXPECT_FALSE(generate(forced, thought + "Hello").taken);
    EXPECT_FALSE(generate(format_of(source, {kHello, kTools, "", "g"}), thought + call).taken);
  }
}

TEST(CallSyntax, HoldsArgumentsToTheSchemaOnceACallBegins) {
  for (const auto& [source, thought, call, then, arguments, end] : kFamilies) {
    SCOPED_TRACE(source);
    const auto format = format_of(source);
    const std::string start = thought + call.substr(0, call.find("12"));
    EXPECT_TRUE(generate(format, start + "-3").taken);
    EXPECT_FALSE(generate(format, start + "1.5").taken);
    EXPECT_FALSE(generate(format, start + "1").may_end());
    const auto single =
        format_of(source, {.messages = kHello, .tools = kTools, .parallel_tool_calls = false});
    EXPECT_TRUE(generate(single, thought + call + end).matcher.finished());
  }
}

TEST(CallSyntax, TakesEachParameterOnceInAnyOrder) {
  const auto takes = [format = format_of(kMistral)](const std::string& arguments) {
    return generate(format, "[TOOL_CALLS]f[ARGS]" + arguments).may_end();
  };
  EXPECT_TRUE(takes(R"({"e": "y", "n": 1, "s": "\ud83d\ude00"})"));
  for (const char* wrong :
       {"{}", R"({"s": ""})", R"({"n": 1, "n": 1})", R"({"n": 1, "z": 1})", R"({"n": 1, "e": "z"})"})
    EXPECT_FALSE(takes(wrong)) << wrong;
  EXPECT_FALSE(
      generate(format_of(kMistral), R"([TOOL_CALLS]f[ARGS]{"n":1,"s":"","o":{},"b":true,"e":"x","u":5,)")
          .taken);
}

TEST(CallSyntax, TextOutsideACallNeedsNoMask) {
  const std::string prose = "If a < b, use {\"name\": \"Ada\"}:\n```json\n[1]\n``` <|start|> to me";
  for (const Family& family : kFamilies) {
    Outcome outcome = generate(format_of(family.source), family.thought + prose);
    EXPECT_TRUE(outcome.may_end() && outcome.matcher.idle() && !outcome.ever_held) << family.source;
  }
  const auto qwen = format_of(kQwen);
  EXPECT_FALSE(generate(qwen, "The <tool_call>-tag is one").ever_held);
  EXPECT_FALSE(generate(qwen, "<think>\n" + kObjectOfG).ever_held);
  EXPECT_TRUE(generate(qwen, "<tool_call>" + kObjectOfG + "</tool_call>").matcher.idle());
  EXPECT_FALSE(generate(qwen, R"(A <tool_call>-tag: <tool_call>{"name": "h)").taken);
  EXPECT_FALSE(generate(qwen, R"({"name": "f", "arguments": {})").taken);
}

TEST(CallSyntax, TheReplyIsACallOrTheAnswerThatWasAskedFor) {
  const std::map<std::string, std::string> headers{
      {kHarmony, "<|channel|>final<|message|>"}, {kMuse, " to=user<|message|>"}, {kFunctionary2, "all\n"}};
  for (const auto& [source, thought, call, then, arguments, end] : kFamilies) {
    SCOPED_TRACE(source);
    const auto format = format_of(source, {kHello, kTools}, compile_schema(R"({"required": ["a"]})"));
    const std::string start = thought + (headers.contains(source) ? headers.at(source) : "");
    const std::string answer = R"({"a": )" + json_quote(thought + call) + "}";
    const std::string reasoning = thought.empty() ? "|" : "r|";
    EXPECT_TRUE(generate(format, start + answer).matcher.finished());
    EXPECT_EQ(parse(format, start + answer), reasoning + answer);
    EXPECT_FALSE(generate(format, start + "Hello").taken);
    EXPECT_FALSE(generate(format, start).may_end());
    EXPECT_TRUE(generate(format, thought + call + end).may_end());
    EXPECT_EQ(parse(format, thought + call + end), reasoning + "|f " + arguments);
  }
}

TEST(CallSyntax, PassesOverWhatItCannotEnforceUnlessTheToolIsStrict) {
  const auto tools = [](std::string_view parameters, bool strict) {
    return formatted(R"([{{"name": "f", "strict": {}, "parameters": {}}}])", strict, parameters);
  };
  const auto takes = [&](std::string_view parameters, const std::string& arguments) {
    return generate(format_of(kMistral, {kHello, tools(parameters, false)}),
                    "[TOOL_CALLS]f[ARGS]" + arguments)
        .may_end();
  };
  const std::string odd =
      R"json({"properties": {"a": {"type": "string", "not": {}, "pattern": "(?=a)", "format": "x"},
      "b": {"type": "str"}, "c": {"format": "uri"}}})json";
  EXPECT_TRUE(takes(odd, R"({"a": "", "b": 1, "c": "file:///a"})"));
  EXPECT_FALSE(takes(odd, R"({"a": 1})"));
  for (const char* hopeless : {R"({"required": ["a"], "properties": {"a": false}})",
                               R"({"properties": {"a": {"pattern": "(a{9999}){9999}"}}})"})
    EXPECT_TRUE(takes(hopeless, R"({"b": 1})"));
  EXPECT_THAT([&] { format_of(kMistral, {kHello, tools(odd, true)}); },
              fails_with(R"("f": JSON schema: the keyword "not")"));
  EXPECT_THAT([&] { format_of(kMistral, {kHello, tools(odd, false), "", "f"}); }, fails_with("\"not\""));
}

}  // namespace
}  // namespace plancha::text
