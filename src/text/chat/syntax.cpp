#include "text/chat/syntax.h"

#include <algorithm>

namespace plancha::text {
namespace {

using enum CallForm::Where;
using enum CallSyntax::Need;

// {"name": "f", "arguments": {...}}, after a marker and with none.
const std::string kCallObject = R"({~"name":~"$",~"arguments":~@~})",
                  kLooseCallObject = R"({~"name":~"$",~"arguments"!:~@~})",
                  kWrittenCallObject = R"({"name": "$", "arguments": @})";

const std::vector<CallForm> kHermesForms{{"<tool_call>!~" + kCallObject + "~</tool_call>"},
                                         {R"(<tool_call>!~{~"arguments":~@,~"name":~"$"~}~</tool_call>)"},
                                         {kLooseCallObject, kLeading},
                                         {"\n" + kLooseCallObject, kLoose},
                                         {"```(json)(xml)~" + kLooseCallObject + "~```", kLoose},
                                         {"<tools>~" + kLooseCallObject + "~</tools>", kLoose}};
const std::string kWrittenHermesCall = "<tool_call>\n" + kWrittenCallObject + "\n</tool_call>";

const std::string kLlamaStart = R"-({~("type":~"function",~)"name":~"$",~"parameters")-";
const std::string kMistralCall = R"({~"name":~"$",~"arguments":~@(,~"id":~"%")~})";
const std::string kHarmonyBody = "(~<|constrain|>~json)( json)( code)<|message|>~@",
                  kHarmonyType = "(~<|constrain|>~%)( %)<|message|>";

// The first row that fits a template is taken.
const std::vector<CallSyntax> kCallSyntaxes{
    {.name = "Muse Glimmer",
     .signs = {"<atem:invoke", "<|eom|>"},
     .forms = {{R"(~to=$<|message|>!~<atem:function_calls>~<atem:invoke name="$">@~</atem:function_calls>)"}},
     .notation = {.kind = Notation::Kind::kTags,
                  .key_open = "<atem:parameter name=\"",
                  .key_close = "\">",
                  .value_close = "</atem:parameter>",
                  .close = "</atem:invoke>"},
     .headers = {"<|eom|>",
                 "<|start|>assistant",
                 "~to=self<|message|>",
                 {"(~to=user)<|message|>", "~to=%<|message|>"}},
     .needs = kWholeTools},
    {.name = "harmony",
     .signs = {"<|channel|>", "<|message|>"},
     .forms = {{"~to!=functions.$<|channel|>(commentary)(analysis)" + kHarmonyBody},
               {"<|channel|>(commentary)(analysis) to!=functions.$" + kHarmonyBody}},
     .headers = {"<|end|>",
                 "<|start|>assistant",
                 "(<|channel|>commentary)<|channel|>analysis<|message|>",
                 {"<|channel|>final(~<|constrain|>~json)<|message|>",
                  "(<|channel|>%)<|channel|>%( to=%)" + kHarmonyType, "~to=%<|channel|>%" + kHarmonyType}},
     .needs = kOneCallATurn | kOnlyThinking | kWholeTools,
     .turn_ends = {"<|call|>", "<|return|>"}},
    {.name = "Functionary 3.2",
     .signs = {">>>all"},
     .forms = {{"$\n!@"}},
     .headers = {.start = ">>>", .content = {"all\n"}},
     .needs = kTextArguments},
    {.name = "Functionary 3.1",
     .signs = {"<function=", "<|start_header_id|>"},
     .forms = {{"<function!=$>~@~</function>"}},
     .needs = kWholeTools},
    {.name = "Gemma 4",
     .signs = {"<|tool_call>"},
     .forms = {{"<|tool_call>!call:$@<tool_call|>"}},
     .notation = {.kind = Notation::Kind::kMarked, .quote = "<|\"|>"}},
    {.name = "Qwen3-Coder",
     .signs = {"<tool_call>", "<function=", "<parameter="},
     .forms = {{"<tool_call>!~<function=$>@~</tool_call>"}, {"<function=$>!@~</tool_call>", kLoose}},
     .notation = {.kind = Notation::Kind::kTags,
                  .key_open = "<parameter=",
                  .key_close = ">",
                  .value_close = "</parameter>",
                  .close = "</function>",
                  .own_lines = true}},
    {.name = "Mistral",
     .signs = {"[TOOL_CALLS]", "[ARGS]"},
     .forms = {{"[TOOL_CALLS]!~$([CALL_ID]%)[ARGS]~@"}},
     .needs = kShortIds},
    {.name = "Mistral Nemo",
     .signs = {"[TOOL_CALLS]"},
     .forms = {{"[TOOL_CALLS]!~[~" + kMistralCall, kMarked, "~,~" + kMistralCall, "~]"}},
     .needs = kShortIds},
    {.name = "LFM2",
     .signs = {"List of tools: ", "<|im_start|>"},
     .forms = {{"<|tool_call_start|>!~[~$@", kMarked, "~,~$@", "~]~<|tool_call_end|>"}},
     .notation = {.kind = Notation::Kind::kPython},
     .written = {"<|tool_call_start|>[$@", kMarked, ", $@", "]<|tool_call_end|>"}},
    {.name = "Granite 3",
     .signs = {"<|tool_call|>", "<|start_of_role|>"},
     .forms = {{"<|tool_call|>!~[~" + kCallObject, kMarked, "~,~" + kCallObject, "~]"},
               {"(<tool_call>~)[~" + kLooseCallObject, kLeading, "~,~" + kCallObject, "~]"}},
     .written = {"<|tool_call|>[" + kWrittenCallObject, kMarked, ", " + kWrittenCallObject, "]"}},
    {.name = "Phi-4",
     .signs = {"<|tool|>", "<|/tool|>"},
     .forms = {{"<|tool_call|>!~[~" + kCallObject, kMarked, "~,~" + kCallObject, "~]~<|/tool_call|>"},
               {"(functools)[~" + kLooseCallObject, kLeading, "~,~" + kCallObject, "~]"}},
     .needs = kToolsInSystem,
     .written = {"<|tool_call|>[" + kWrittenCallObject, kMarked, ", " + kWrittenCallObject,
                 "]<|/tool_call|>"}},
    {.name = "Llama 3",
     .signs = {"<|start_header_id|>", R"("parameters": )"},
     .forms = {{kLlamaStart + "!:~@~}", kLeading},
               {"<|python_tag|>!~" + kLlamaStart + ":~@~}"},
               {";~" + kLlamaStart + "!:~@~}", kLeading}},
     .needs = kOneCallATurn}};

const std::vector<ReasoningSyntax> kReasoningSyntaxes{
    {"<|channel>thought", "<|channel>thought", "<channel|>"},
    {"<response></response>", "<think>", "</think>", {"<response>", "</response>"}},
    {"<think>", "<think>", "</think>"},
    {"</think>", "<think>", "</think>"},
    {"[THINK]", "[THINK]", "[/THINK]"}};

/// Joins a family's patterns into the sections of one reply.
class LayoutWriter {
 public:
  LayoutWriter(const CallSyntax& calls, const ReasoningSyntax* reasoning, Demands demands)
      : calls_(calls), headers_(calls.headers), reasoning_(reasoning), demands_(std::move(demands)) {}

  ReplyLayout write() {
    using enum Section::Kind;
    const bool is_free = layout_.is_free = !demands_.forced && !demands_.has_answer;
    layout_.has_headers = !headers_.start.empty();
    layout_.notation = calls_.notation;
    const bool has_gaps = is_free || (!demands_.forced && !layout_.has_headers);
    const Section gap{has_gaps ? kGap : kMarkers, {}, demands_.forced ? kEnd : kText};
    layout_.sections = {gap,
                        gap,
                        is_free ? gap : Section{kMarkers, {}, kEnd, true},
                        {Section::Kind::kReasoning, {}, kThoughts, is_free},
                        {is_free ? kContent : kAnswer, {}, kText, is_free},
                        {kMarkers, {}, kEnd, true}};
    add_lists();
    layout_.has_headers ? add_messages() : add_plain_reply();
    const bool is_plain =
        layout_.sections[kStart].exits.empty() || (is_free && demands_.start == Demands::kInContent);
    layout_.start = demands_.start == Demands::kInReasoning ? kThoughts : is_plain ? kText : kStart;
    layout_.tools = std::move(demands_.tools);
    return std::move(layout_);
  }

 private:
  enum { kStart, kAfterThoughts, kAfterCall, kThoughts, kText, kEnd };

  void add(int section, std::string pattern, int to) {
    layout_.sections[section].exits.push_back({std::move(pattern), to});
  }

  void add_lists() {
    const bool several = demands_.parallel && !demands_.forced;
    for (const CallForm& form : calls_.forms) {
      const int after = several ? kAfterCall : kEnd, list = int(layout_.sections.size());
      targets_.push_back(form.close.empty() ? after : list);
      if (form.close.empty() || demands_.tools.empty()) continue;
      layout_.sections.push_back({.otherwise = after});
      if (several) add(list, form.next, list);
      add(list, form.close, after);
    }
  }

  /// Where something is demanded, a call is marked or in the form that was taught.
  void add_calls(int section, const std::string& lead, CallForm::Where widest) {
    for (size_t index = 0; index < calls_.forms.size() && !demands_.tools.empty(); ++index) {
      const CallForm& form = calls_.forms[index];
      if (form.where <= widest && (layout_.is_free || index == 0 || form.where == kMarked))
        add(section, lead + form.call, targets_[index]);
    }
  }

  void add_plain_reply() {
    if (reasoning_ != nullptr) {
      if (demands_.start == Demands::kAtStart || layout_.is_free)
        add(kStart, "~" + std::string(reasoning_->open), kThoughts);
      add(kThoughts, std::string(reasoning_->close), kAfterThoughts);
      add_calls(kThoughts, "", kMarked);
      for (const std::string_view marker : reasoning_->dropped)
        if (layout_.is_free) add(kText, std::string(marker), kText);
    }
    for (const int section : {kStart, kAfterThoughts, kAfterCall}) add_calls(section, "~", kLeading);
    if (layout_.is_free) add_calls(kText, "", kLoose);
  }

  void add_headers(int section, const std::string& lead) {
    if (!headers_.reasoning.empty()) add(section, lead + headers_.reasoning, kThoughts);
    add_calls(section, lead, kLeading);
    const size_t kinds = layout_.is_free ? headers_.content.size() : demands_.forced ? 0 : 1;
    for (size_t index = 0; index < kinds; ++index) add(section, lead + headers_.content[index], kText);
  }

  void add_messages() {
    const std::string between = headers_.end + headers_.start;
    if (demands_.start != Demands::kInContent) {
      add_headers(kStart, "");
    } else {
      add_calls(kStart, between, kLeading);
      if (!demands_.forced) layout_.sections[kStart].kind = Section::Kind::kGap;
    }
    if (!headers_.reasoning.empty()) add(kThoughts, headers_.end, kAfterThoughts);
    add_headers(kAfterThoughts, headers_.start);
    if (!layout_.is_free) return add_calls(kAfterCall, between, kLeading);
    add_headers(kAfterCall, between);
    add_headers(kText, between);
  }

  const CallSyntax& calls_;
  const Headers& headers_;
  const ReasoningSyntax* reasoning_;
  Demands demands_;
  ReplyLayout layout_;
  std::vector<int> targets_;  // for each form, the section after a call in it
};

}  // namespace

const CallSyntax& hermes_syntax() {
  static const CallSyntax hermes{.name = "Hermes",
                                 .forms = kHermesForms,
                                 .written = {kWrittenHermesCall, kMarked, "\n" + kWrittenHermesCall}};
  return hermes;
}

const CallSyntax* find_call_syntax(std::string_view source) {
  const auto has = [&](std::string_view sign) { return source.contains(sign); };
  if (!has("tools")) return nullptr;
  const auto found = std::ranges::find_if(
      kCallSyntaxes, [&](const CallSyntax& syntax) { return std::ranges::all_of(syntax.signs, has); });
  const bool is_hermes = has("<tool_call>") && (has(R"("arguments")") || has(R"(\"arguments\")"));
  return found != kCallSyntaxes.end() ? &*found : is_hermes ? &hermes_syntax() : nullptr;
}

const ReasoningSyntax* find_reasoning_syntax(std::string_view source) {
  const auto found = std::ranges::find_if(
      kReasoningSyntaxes, [&](const ReasoningSyntax& syntax) { return source.contains(syntax.sign); });
  return found == kReasoningSyntaxes.end() ? nullptr : &*found;
}

ReplyLayout lay_out_reply(const CallSyntax& calls, const ReasoningSyntax* reasoning, Demands demands) {
  return LayoutWriter(calls, reasoning, std::move(demands)).write();
}

}  // namespace plancha::text
