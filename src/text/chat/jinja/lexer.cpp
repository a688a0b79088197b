#include "text/chat/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "text/chat/jinja/strings.h"

namespace plancha::jinja {
namespace {

bool is_decimal(char c) { return c >= '0' && c <= '9'; }

template <class T, class... Options>
T parse_number(std::string digits, Options... options) {
  std::erase(digits, '_');
  T number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, options...);
  if (error != std::errc() || end != digits.data() + digits.size())
    raise("'{}' is not a valid number", digits);
  return number;
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), rest_(source), line_(line) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      size_t start = rest_.find('{');
      while (start != kNowhere && rest_.substr(start + 1, 1).find_first_of("{%#") != 0) {
        start = rest_.find('{', start + 1);
      }
      text_before_tag(start);
      if (!rest_.empty()) tag();
    }
    add(Token::kEnd, "the end");
    return std::move(tokens_);
  }

 private:
  void add(Token::Kind kind, std::string_view text, Value value = {}) {
    tokens_.push_back({kind, line_, std::string(text), std::move(value)});
  }

  std::string_view advance(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += int(std::ranges::count(taken, '\n'));
    return taken;
  }

  bool skip(std::string_view prefix) { return rest_.starts_with(prefix) && !advance(prefix.size()).empty(); }
  void skip_space() { advance(rest_.size() - strip_left(rest_).size()); }

  void text_before_tag(size_t length) {
    const size_t start = source_.size() - rest_.size();
    std::string_view text = advance(length);
    const std::string_view sign = rest_.substr(std::min<size_t>(2, rest_.size()), 1);
    if (sign == "-") {
      text = strip_right(text);
    } else if (sign != "+" && !rest_.empty() && rest_[1] != '{') {
      const size_t last_line = text.rfind('\n') + 1;
      const bool starts_line = last_line > 0 || start == 0 || source_[start - 1] == '\n';
      if (starts_line && strip_left(text.substr(last_line)).empty()) text = text.substr(0, last_line);
    }
    if (!text.empty()) add(Token::kText, "text", text);
  }

  /// Takes a tag's end, with the white space that goes with it.
  bool close(const std::string& end) {
    if (skip("-" + end)) {
      skip_space();
      return true;
    }
    if (end != "}}" && skip("+" + end)) return true;
    if (!skip(end)) return false;
    if (end != "}}") skip("\n");
    return true;
  }

  /// The length of "{% word " if `text` starts with a tag that holds only that word, else 0.
  static size_t bare_tag(std::string_view text, std::string_view word) {
    std::string_view rest = text.substr(2);
    if (rest.starts_with('-') || rest.starts_with('+')) rest.remove_prefix(1);
    if (!(rest = strip_left(rest)).starts_with(word)) return 0;
    rest = strip_left(rest.substr(word.size()));
    const bool ends = rest.starts_with("%}") || rest.starts_with("-%}") || rest.starts_with("+%}");
    return ends ? text.size() - rest.size() : 0;
  }

  void raw() {
    advance(bare_tag(rest_, "raw"));
    if (!skip("%}")) close("%}");  // trim_blocks leaves the line break after this one tag
    size_t end = rest_.find("{%");
    while (end != kNowhere && bare_tag(rest_.substr(end), "endraw") == 0) end = rest_.find("{%", end + 2);
    if (end == kNowhere) raise("a raw block is not closed");
    text_before_tag(end);
    advance(bare_tag(rest_, "endraw"));
    close("%}");
  }

  void comment() {
    const size_t end = rest_.find("#}");
    if (end == kNowhere) raise("a comment is not closed");
    advance(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    close("#}");
  }

  void tag() {
    if (rest_[1] == '%' && bare_tag(rest_, "raw") > 0) return raw();
    const std::string_view open = advance(2);
    if (!skip("-")) skip("+");
    if (open == "{#") return comment();
    const std::string end = open == "{{" ? "}}" : "%}";
    add(Token::kSymbol, open);
    for (int braces = 0; skip_space(), braces > 0 || !close(end);) {
      if (rest_.empty()) raise("'{}' is not closed", open);
      braces += int(rest_[0] == '{') - int(rest_[0] == '}');
      word();
    }
    add(Token::kSymbol, end);
  }

  void word() {
    if (is_decimal(rest_[0])) return number();
    if (rest_[0] == '"' || rest_[0] == '\'') return string();
    std::string_view after = rest_;
    while (!after.empty() && (after[0] == '_' || is_decimal(after[0]) || is_letter(code_point(after)))) {
      take_character(after);
    }
    if (after.size() < rest_.size()) return add(Token::kName, advance(rest_.size() - after.size()));
    for (const std::string_view symbol : {"**", "//", "==", "!=", "<=", ">="}) {
      if (skip(symbol)) return add(Token::kSymbol, symbol);
    }
    add(Token::kSymbol, advance(take_character(after).size()));
  }

  void number() {
    if (skip("0x")) {
      const std::string digits(advance(rest_.find_first_not_of("0123456789abcdefABCDEF_")));
      return add(Token::kLiteral, digits, parse_number<int64_t>(digits, 16));
    }
    const auto digits_from = [&](size_t start) {
      return std::min(rest_.find_first_not_of("0123456789_", start), rest_.size());
    };
    const auto is_at = [&](size_t place, std::string_view any) {
      return place < rest_.size() && any.find(rest_[place]) != kNowhere;
    };
    const size_t whole = digits_from(0);
    size_t end = whole;
    if (tokens_.back().text != ".") {  // in a.0.1 both are indices
      if (is_at(end, ".") && is_at(end + 1, "0123456789")) end = digits_from(end + 1);
      const size_t exponent = end + (is_at(end + 1, "+-") ? 2 : 1);
      if (is_at(end, "eE") && is_at(exponent, "0123456789")) end = digits_from(exponent);
    }
    const std::string digits(advance(end));
    add(Token::kLiteral, digits,
        end == whole ? Value(parse_number<int64_t>(digits)) : parse_number<double>(digits));
  }

  void string() {
    const std::string_view quote = advance(1);
    std::string text;
    while (!skip(quote)) {
      if (rest_.size() < 2) raise("a string is not closed");
      if (skip("\\")) {
        escape(text);
      } else {
        text += advance(1);
      }
    }
    add(Token::kLiteral, "a string", std::move(text));
  }

  void escape(std::string& text) {
    constexpr std::string_view kLetters = "abfnrtv\\'\"", kMeanings = "\a\b\f\n\r\t\v\\'\"";
    const char letter = rest_[0];
    if (const size_t place = kLetters.find(letter); place != kNowhere) {
      advance(1);
      text += kMeanings[place];
    } else if (skip("x") || skip("u") || skip("U")) {
      const std::string digits(advance(letter == 'x' ? 2 : letter == 'u' ? 4 : 8));
      append_code_point(text, parse_number<int32_t>(digits, 16));
    } else if (letter >= '0' && letter <= '7') {
      const std::string digits(
          advance(std::min<size_t>(3, rest_.substr(0, 3).find_first_not_of("01234567"))));
      append_code_point(text, parse_number<int32_t>(digits, 8));
    } else if (letter == 'N' || (letter & 0x80) != 0) {
      raise("a string has an escape that is not supported");
    } else if (!skip("\n")) {
      text += '\\';
    }
  }

  std::string_view source_, rest_;
  int& line_;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> lex(std::string_view source, int& line) {
  std::string text = replace(replace(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text, line).run();
}

}  // namespace plancha::jinja
