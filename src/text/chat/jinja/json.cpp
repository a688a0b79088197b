#include "text/chat/jinja/json.h"

#include <simdjson.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "text/chat/jinja/strings.h"

namespace plancha::jinja {
namespace {

Value convert(simdjson::dom::element element) {
  using enum simdjson::dom::element_type;
  switch (element.type()) {
    case ARRAY: {
      List list;
      for (const auto child : simdjson::dom::array(element)) list.push_back(convert(child));
      return list;
    }
    case OBJECT: {
      Dict dict;
      for (const auto [key, child] : simdjson::dom::object(element)) dict.set(key, convert(child));
      return dict;
    }
    case INT64:
      return int64_t(element);
    case DOUBLE:
      return double(element);
    case STRING:
      return std::string_view(element);
    case BOOL:
      return bool(element);
    case NULL_VALUE:
      return nullptr;
    default:
      raise("the integer {} does not fit in 63 bits", uint64_t(element));
  }
}

class Writer {
 public:
  explicit Writer(const JsonStyle& style) : style_(style) {}

  void write(const Value& value, int level) {
    spend(1);
    if (value.is_text()) return quote(value.text());
    if (value.is(Type::kDict)) return write_dict(value.dict().entries(), level);
    if (!value.is(Type::kList) && !value.is(Type::kTuple)) return write_scalar(value);
    out += '[';
    for (bool first = true; const Value& element : value.array()) {
      separate(!std::exchange(first, false), level + 1);
      write(element, level + 1);
    }
    if (value.truth()) separate(false, level);
    out += ']';
  }

  std::string out;

 private:
  void write_dict(std::vector<Dict::Entry> entries, int level) {
    if (style_.sort_keys) std::ranges::stable_sort(entries, std::less<>(), &Dict::Entry::key);
    out += '{';
    for (bool first = true; const auto& [key, value] : entries) {
      separate(!std::exchange(first, false), level + 1);
      if (key.is_text()) {
        quote(key.text());
      } else {
        out += '"';
        write_scalar(key);
        out += '"';
      }
      out += style_.colon;
      write(value, level + 1);
    }
    if (!entries.empty()) separate(false, level);
    out += '}';
  }

  void write_scalar(const Value& value) {
    if (value.is(Type::kNone)) {
      out += "null";
    } else if (!value.is_number()) {
      value.refuse("a value that JSON can hold");
    } else if (value.is(Type::kBool)) {
      out += value.truth() ? "true" : "false";
    } else if (std::isfinite(value.number())) {
      out += value.repr();
    } else {
      out += std::isnan(value.number()) ? "NaN" : value.number() < 0 ? "-Infinity" : "Infinity";
    }
  }

  void separate(bool comma, int level) {
    if (comma) out += style_.comma;
    check_text_size(out.size());
    if (!style_.indent) return;
    out += '\n';
    for (int i = 0; i < level; ++i) check_text_size(out.append(*style_.indent).size());
  }

  void quote(std::string_view text) {
    constexpr std::string_view kShort = "\"\\\b\f\n\r\t", kLetters = "\"\\bfnrt";
    out += '"';
    while (!text.empty()) {
      const std::string_view character = take_character(text);
      const int32_t code = code_point(character);
      if (const size_t place = kShort.find(character[0]); place != std::string_view::npos) {
        (out += '\\') += kLetters[place];
      } else if (code >= ' ' && (code < 0x7f || !style_.ensure_ascii)) {
        out += character;
      } else if (code < 0x10000) {
        out += formatted("\\u{:04x}", code);
      } else {
        out += formatted("\\u{:04x}\\u{:04x}", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
      }
    }
    out += '"';
  }

  const JsonStyle& style_;
};

}  // namespace

bool is_utf8(std::string_view text) { return simdjson::validate_utf8(text.data(), text.size()); }

std::optional<Value> parse_json(std::string_view text, std::string* why) {
  check_text_size(text.size());
  simdjson::dom::parser parser;
  simdjson::dom::element root;
  simdjson::error_code error = parser.allocate(text.size(), kMaxValueDepth);
  if (!error) error = parser.parse(text.empty() ? "" : text.data(), text.size()).get(root);
  if (!error) return convert(root);
  if (why != nullptr) *why = simdjson::error_message(error);
  return std::nullopt;
}

std::string to_json(const Value& value, const JsonStyle& style) {
  Writer writer(style);
  writer.write(value, 0);
  return std::move(writer.out);
}

}  // namespace plancha::jinja
