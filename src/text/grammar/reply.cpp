// A chat reply's grammar, from its layout.
#include <algorithm>

#include "text/grammar.h"
#include "text/grammar/compiler.h"

namespace plancha::text {
namespace {

class ReplyCompiler {
 public:
  using Node = Grammar::Node;

  ReplyCompiler(Grammar& grammar, const ReplyLayout& layout)
      : grammar_(grammar), layout_(layout), scalars_(grammar, layout.notation), word_(grammar.add()) {
    const Node letter = grammar.count(word_, 1, kMaxWord);
    for (int byte = 0; byte < 0x80; ++byte)
      if (is_word_byte(char(byte))) grammar.bytes(letter, byte, byte, word_);
    grammar.at_least(word_, 1, Grammar::kReturn);
  }

  void compile() {
    const Node answer = grammar_.start;
    add_tools();
    for (size_t index = 0; index < layout_.sections.size(); ++index) sections_.push_back(grammar_.add());
    for (int index = 0; index < int(sections_.size()); ++index) add_section(index, answer);
    grammar_.start = sections_[layout_.start];
    grammar_.markers = layout_.markers();
    grammar_.marked_quote = layout_.notation.quote;
    grammar_.prune();
  }

 private:
  static constexpr int kNoTool = -1;

  /// Clients send schemas that nobody has ever enforced. If one fails and is not strict, any object will do.
  void add_tools() {
    if (layout_.tools.empty()) return;
    const Tool any{.schema = R"({"type": "object"})"};
    const Node any_object = SchemaCompiler(grammar_, scalars_).compile(any, grammar_.typed_values[any.name]);
    for (const Tool& tool : layout_.tools) {
      try {
        arguments_.push_back(
            SchemaCompiler(grammar_, scalars_).compile(tool, grammar_.typed_values[tool.name]));
      } catch (const Error& error) {
        if (tool.strict) fail(error.kind(), "the tool {}: {}", json_quote(tool.name), error.what());
        scalars_.forget();
        arguments_.push_back(Grammar::kNew);
      }
    }
    grammar_.renew_limits();
    const std::vector<bool> finishes = grammar_.finishing();
    for (size_t index = 0; index < arguments_.size(); ++index) {
      const Tool& tool = layout_.tools[index];
      if (arguments_[index] != Grammar::kNew && finishes[arguments_[index]]) continue;
      if (tool.strict)
        fail(ErrorKind::kInvalidArgument, "the tool {}: no value satisfies its schema",
             json_quote(tool.name));
      arguments_[index] = any_object;
      grammar_.typed_values.erase(tool.name);
    }
  }

  void add_section(int index, Node answer) {
    using enum Section::Kind;
    const Section& section = layout_.sections[index];
    const Node node = sections_[index];
    if (section.may_end) grammar_.skip(node, Grammar::kReturn);
    if (section.kind == kAnswer) grammar_.skip(node, answer);
    if (section.kind == kContent) grammar_.resume = node;
    if (section.kind == kReasoning || section.kind == kContent) {
      grammar_.bytes(node, 0, 0xff, node);
      if (layout_.is_free) grammar_.places[node].role = Grammar::Role::kFree;
    }
    // The parser drops white space after a marker, and keeps it at the reply's start.
    if (section.kind == kGap) {
      const bool pads = !layout_.is_free && index != layout_.start;
      grammar_.skip(pads ? grammar_.call(node, scalars_.blanks()) : node, sections_[section.otherwise]);
    }
    for (const Exit& exit : section.exits) {
      // A text is reasoning or it is not, so its markers leave no other reading.
      const bool decides = (section.kind == kReasoning || layout_.sections[exit.to].kind == kReasoning) &&
                           !exit.pattern.contains('!');
      add_pattern(node, exit.pattern + (decides ? "!" : ""), sections_[exit.to], kNoTool);
    }
  }

  /// From the first sign that depends on the tool, each has its own path. Exits that end alike share those.
  Node for_each_tool(std::string_view rest, Node to) {
    const auto [known, is_new] = calls_.try_emplace({std::string(rest), to});
    if (!is_new) return known->second;
    const Node fork = known->second = grammar_.add();
    for (int tool = 0; tool < int(arguments_.size()); ++tool) add_pattern(fork, rest, to, tool);
    return fork;
  }

  void add_pattern(Node node, std::string_view pattern, Node to, int tool) {
    Node group_start = Grammar::kReturn;
    bool named = false;
    for (size_t at = 0; at < pattern.size(); ++at) {
      const char sign = pattern[at];
      if (tool == kNoTool && (sign == '$' || sign == '@')) {
        grammar_.skip(node, for_each_tool(pattern.substr(at), to));
        return;
      }
      node = sign == '~'   ? grammar_.call(node, scalars_.blanks())
             : sign == '%' ? grammar_.call(node, word_)
             : sign == '$' ? grammar_.text(node, layout_.tools[tool].name)
             : sign == '@' ? grammar_.call(node, arguments_[tool])
             : sign == '(' ? grammar_.skip(group_start = node)
             : sign == ')' ? grammar_.skip(group_start, grammar_.skip(node))
             : sign == '!' ? node
                           : grammar_.text(node, {&sign, 1});
      named = named || sign == '$';
      if (sign == '!') grammar_.places[node].role = Grammar::Role::kCommits;
      if (named && pattern.find('!', at + 1) != pattern.npos)
        grammar_.places[node].role = Grammar::Role::kWatched;
    }
    grammar_.skip(node, to);
  }

  Grammar& grammar_;
  const ReplyLayout& layout_;
  ScalarRules scalars_;
  Node word_;
  std::vector<Node> sections_, arguments_;
  std::map<std::pair<std::string, Node>, Node> calls_;
};

}  // namespace

std::shared_ptr<const Grammar> compile_reply(const ReplyLayout& layout,
                                             std::shared_ptr<const Grammar> answer) {
  if (layout.is_free && layout.tools.empty()) return nullptr;
  if (layout.sections[layout.start].kind == Section::Kind::kAnswer) return answer;
  auto grammar = answer ? std::make_shared<Grammar>(*answer) : std::make_shared<Grammar>();
  grammar->renew_limits();
  ReplyCompiler(*grammar, layout).compile();
  return grammar;
}

}  // namespace plancha::text
