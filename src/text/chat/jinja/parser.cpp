#include "text/chat/jinja/parser.h"

#include <algorithm>
#include <utility>

#include "text/chat/jinja/lexer.h"

namespace plancha::jinja {
namespace {

using enum Node::Kind;
using Words = std::initializer_list<std::string_view>;

constexpr int kDescentCost = 5;  // a bracket or block takes a dozen calls of the parser

void adopt(Node& parent, Node child) {
  parent.height = std::max(parent.height, child.height + 1);
  if (parent.height > kMaxDepth) raise("nested too deeply");
  parent.children.push_back(std::move(child));
}

/// Recursive descent, with Jinja's precedence.
class Parser {
 public:
  Parser(std::vector<Token> tokens, int& line) : tokens_(std::move(tokens)), line_(line = 1) {}

  /// Statements up to one of the tags `ends`, whose name is then the next token; with none, to the end.
  Node body(Words ends) {
    const Nesting nesting(kDescentCost);
    Node result = node(kBody);
    while (peek().kind != Token::kEnd) {
      if (peek().kind == Token::kText) {
        adopt(result, node(kOutput, "", literal(next().value)));
      } else if (skip("{{")) {
        adopt(result, node(kOutput, "", tuple(&Parser::expression)));
        expect("}}");
      } else {
        expect("{%");
        if (at(ends)) return result;
        adopt(result, statement());
        expect("%}");
      }
    }
    if (ends.size() > 0) raise("'{}' is missing", *std::rbegin(ends));
    return result;
  }

 private:
  template <class... Children>
  Node node(Node::Kind kind, std::string_view name = "", Children... children) const {
    Node result{.kind = kind, .line = line_, .name = std::string(name)};
    if (kind == kAttribute || kind == kKeyword) result.value = name;
    (adopt(result, std::move(children)), ...);
    return result;
  }
  Node literal(Value value) const { return {.kind = kLiteral, .line = line_, .value = std::move(value)}; }

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(place_ + ahead, tokens_.size() - 1)]; }
  const Token& next() {
    const Token& token = peek();
    ++place_;
    line_ = token.line;
    return token;
  }
  bool at(Words words) const {
    return (peek().kind == Token::kName || peek().kind == Token::kSymbol) &&
           std::ranges::count(words, peek().text) > 0;
  }
  bool skip(std::string_view word) { return at({word}) && (next(), true); }
  void expect(std::string_view word) {
    if (!skip(word)) raise("expected '{}', not '{}'", word, next().text);
  }
  const std::string& name() {
    if (peek().kind != Token::kName) raise("expected a name, not '{}'", next().text);
    return next().text;
  }
  /// Moves to a list's next element, or takes its closing bracket.
  bool more(std::string_view closing, bool first) {
    if (!first && !at({closing})) expect(",");
    return !skip(closing);
  }

  Node block(Words ends) {
    skip(":");
    expect("%}");
    return body(ends);
  }

  /// A block whose output is a value, so that no break can leave it.
  Node closed_block(Node::Kind kind, std::string_view end) {
    const int loops = std::exchange(loops_, 0);
    Node result = node(kind, "", block({end}));
    next();
    loops_ = loops;
    return result;
  }

  Node statement() {
    const std::string& tag = name();
    if (tag == "if") return if_statement();
    if (tag == "for") return for_statement();
    if (tag == "set") return set_statement();
    if (tag == "filter") return node(kOutput, "", filtered_block(filter(literal({})), "endfilter"));
    if (tag == "generation") return node(kOutput, "", closed_block(kCapture, "endgeneration"));
    if (tag == "macro") {
      Node target = node(kName, name());
      return node(kSet, "", std::move(target), macro(parameters(), "endmacro"));
    }
    if (tag == "call") {
      Node signature = at({"("}) ? parameters() : node(kList);
      Node call = expression();
      if (call.kind != kCall) raise("a call block needs a call");
      adopt(call, node(kKeyword, "caller", macro(std::move(signature), "endcall")));
      return node(kOutput, "", std::move(call));
    }
    if (tag != "break" && tag != "continue") raise("the tag '{}' is misplaced or not supported", tag);
    if (loops_ == 0) raise("'{}' is outside a loop", tag);
    return node(tag == "break" ? kBreak : kContinue);
  }

  Node if_statement() {
    Node result = node(kIf);
    do {
      adopt(result, tuple(&Parser::disjunction));
      adopt(result, block({"elif", "else", "endif"}));
    } while (skip("elif"));
    if (skip("else")) {
      adopt(result, literal(true));
      adopt(result, block({"endif"}));
    }
    next();
    return result;
  }

  Node for_statement() {
    Node result = node(kFor, "", tuple(&Parser::target));
    expect("in");
    adopt(result, tuple(&Parser::disjunction));
    adopt(result, skip("if") ? expression() : literal(true));
    ++loops_;
    adopt(result, block({"else", "endfor"}));
    --loops_;
    adopt(result, skip("else") ? block({"endfor"}) : node(kBody));
    next();
    return result;
  }

  Node set_statement() {
    Node result = node(kSet, "", tuple(&Parser::target));
    adopt(result, skip("=") ? tuple(&Parser::expression) : filtered_block(literal({}), "endset"));
    return result;
  }

  /// Further filters, then the block that takes the place of the first one's input.
  Node filtered_block(Node filters, std::string_view end) {
    while (skip("|")) filters = filter(std::move(filters));
    Node block = closed_block(kCapture, end);
    Node* input = &filters;
    for (; input->kind == kFilter; input = input->children.data()) input->height += block.height;
    *input = std::move(block);
    return filters;
  }

  Node target() {
    const Nesting nesting;
    if (skip("(")) {
      Node inner = tuple(&Parser::target);
      expect(")");
      return inner;
    }
    Node variable = node(kName, name());
    return skip(".") ? node(kAttribute, name(), std::move(variable)) : std::move(variable);
  }

  Node parameters() {
    Node list = node(kList);
    for (expect("("); more(")", list.children.empty());) {
      const std::string& parameter = name();
      adopt(list, skip("=") ? node(kKeyword, parameter, expression()) : node(kName, parameter));
    }
    return list;
  }

  Node macro(Node signature, std::string_view end) {
    Node result = closed_block(kMacro, end);
    for (Node& parameter : signature.children) adopt(result, std::move(parameter));
    return result;
  }

  Node tuple(Node (Parser::*element)()) {
    Node first = (this->*element)();
    if (!at({","})) return first;
    Node result = node(kTuple, "", std::move(first));
    while (skip(",") && !at({")", "%}", "}}", "in", "="})) adopt(result, (this->*element)());
    return result;
  }

  Node expression() {
    const Nesting nesting(kDescentCost);
    Node value = disjunction();
    while (skip("if")) {
      Node condition = disjunction();
      value = node(kConditional, "", std::move(condition), std::move(value),
                   skip("else") ? expression() : literal({}));
    }
    return value;
  }

  Node chain(Node::Kind kind, Words operators, Node (Parser::*operand)()) {
    Node left = (this->*operand)();
    while (at(operators)) {
      const std::string& symbol = next().text;
      left = node(kind, symbol, std::move(left), (this->*operand)());
    }
    return left;
  }
  Node disjunction() { return chain(kOr, {"or"}, &Parser::conjunction); }
  Node conjunction() { return chain(kAnd, {"and"}, &Parser::negation); }
  Node sum() { return chain(kArithmetic, {"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain(kArithmetic, {"~"}, &Parser::product); }
  Node product() { return chain(kArithmetic, {"*", "/", "//", "%"}, &Parser::power); }
  Node power() { return chain(kArithmetic, {"**"}, &Parser::filtered); }

  Node negation() {
    const Nesting nesting;
    return skip("not") ? node(kNot, "", negation()) : comparison();
  }

  Node comparison() {
    Node result = node(kComparison, "", sum());
    while (at({"==", "!=", "<", "<=", ">", ">=", "in"}) || (at({"not"}) && peek(1).text == "in")) {
      const std::string symbol = skip("not") && skip("in") ? "not in" : next().text;
      adopt(result, node(kKeyword, symbol, sum()));
    }
    return std::move(result.children.size() == 1 ? result.children[0] : result);
  }

  Node filtered() {
    Node value = signed_value();
    while (at({"|", "is", "("})) {
      value = skip("|")    ? filter(std::move(value))
              : skip("is") ? test(std::move(value))
                           : arguments(node(kCall, "", std::move(value)));
    }
    return value;
  }

  Node signed_value() {
    const Nesting nesting;
    if (!at({"-", "+"})) return postfix(primary());
    const std::string& sign = next().text;
    return node(kSign, sign, signed_value());
  }

  Node filter(Node input) {
    Node result = node(kFilter, name(), std::move(input));
    return at({"("}) ? arguments(std::move(result)) : std::move(result);
  }

  Node test(Node input) {
    const bool negated = skip("not");
    Node result = node(kTest, name(), std::move(input));
    const bool word = peek().kind == Token::kName || peek().kind == Token::kLiteral;
    if (at({"("})) {
      result = arguments(std::move(result));
    } else if ((word || at({"[", "{"})) && !at({"else", "or", "and"})) {
      adopt(result, postfix(primary()));
    }
    return negated ? node(kNot, "", std::move(result)) : std::move(result);
  }

  Node arguments(Node call) {
    for (expect("("); more(")", call.children.size() == 1);) {
      if (peek(1).text != "=") {
        adopt(call, expression());
        continue;
      }
      const std::string& keyword = name();
      next();
      adopt(call, node(kKeyword, keyword, expression()));
    }
    return call;
  }

  Node postfix(Node value) {
    while (at({".", "[", "("})) {
      if (skip("[")) {
        value = subscript(std::move(value));
      } else if (!skip(".")) {
        value = arguments(node(kCall, "", std::move(value)));
      } else if (peek().value.is(Type::kInt)) {
        value = node(kItem, "", std::move(value), literal(next().value));
      } else {
        value = node(kAttribute, name(), std::move(value));
      }
    }
    return value;
  }

  Node subscript(Node object) {
    const auto bound = [&] { return at({":", "]"}) ? literal(nullptr) : expression(); };
    Node result = node(kItem, "", std::move(object), bound());
    if (skip(":")) {
      result.kind = kSlice;
      adopt(result, bound());
      adopt(result, skip(":") ? bound() : literal(nullptr));
    }
    expect("]");
    return result;
  }

  Node primary() {
    if (at({"true", "True", "false", "False"})) return literal(next().text.size() == 4);
    if (skip("none") || skip("None")) return literal(nullptr);
    if (peek().kind == Token::kName) return node(kName, name());
    if (peek().kind == Token::kLiteral) {
      if (!peek().value.is_text()) return literal(next().value);
      std::string text;
      while (peek().kind == Token::kLiteral && peek().value.is_text()) text += next().value.text();
      return literal(std::move(text));
    }
    if (skip("(")) {
      Node inner = at({")"}) ? node(kTuple) : tuple(&Parser::expression);
      expect(")");
      return inner;
    }
    if (!at({"[", "{"})) raise("unexpected '{}'", next().text);
    Node result = node(next().text == "[" ? kList : kDict);
    while (more(result.kind == kList ? "]" : "}", result.children.empty())) {
      adopt(result, expression());
      if (result.kind == kList) continue;
      expect(":");
      adopt(result, expression());
    }
    return result;
  }

  std::vector<Token> tokens_;
  size_t place_ = 0;
  int loops_ = 0;
  int& line_;
};

}  // namespace

Node parse(std::string_view source, int& line) { return Parser(lex(source, line), line).body({}); }

}  // namespace plancha::jinja
