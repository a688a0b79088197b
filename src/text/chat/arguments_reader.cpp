#include "text/chat/arguments_reader.h"

#include <utility>

namespace plancha::text {

ArgumentsReader::ArgumentsReader(const Notation& notation, const Grammar& grammar, const std::string& tool)
    : notation_(notation), grammar_(grammar), untyped_(&grammar.typed_values.at("")), whole_(notation.quote) {
  const auto known = grammar.typed_values.find(tool);
  typed_ = known == grammar.typed_values.end() ? untyped_ : &known->second;
}

bool ArgumentsReader::starts_with(const Notation& notation, char byte) {
  return notation.kind == Notation::Kind::kTags ||
         byte == (notation.kind == Notation::Kind::kPython ? '(' : '{');
}

bool ArgumentsReader::put(char byte, std::string& json) {
  if (notation_.kind != Notation::Kind::kTags) return whole_.put(byte, json);
  if (!value_ && !in_key_) return put_between_values(byte, json);
  in_key_ ? put_in_key(byte, json) : put_in_value(byte, json);
  return false;
}

bool ArgumentsReader::put_between_values(char byte, std::string& json) {
  held_ += byte;
  while (!notation_.key_open.starts_with(held_) && !notation_.close.starts_with(held_)) held_.erase(0, 1);
  if (held_ == notation_.close) {
    json += has_members_ ? "}" : "{}";
    return true;
  }
  in_key_ = held_ == notation_.key_open;
  if (in_key_) held_.clear();
  return false;
}

void ArgumentsReader::put_in_key(char byte, std::string& json) {
  held_ += byte;
  if (!held_.ends_with(notation_.key_close)) return;
  const std::string key = held_.substr(0, held_.size() - notation_.key_close.size());
  held_.clear();
  in_key_ = false;
  json += (std::exchange(has_members_, true) ? ", " : "{") + json_quote(key) + ": ";
  const Grammar::Node rule = typed_->contains(key)            ? typed_->at(key)
                             : typed_->contains(std::nullopt) ? typed_->at(std::nullopt)
                                                              : untyped_->at(std::nullopt);
  value_.emplace(States(grammar_));
  value_->state = value_->states.start(rule);
}

void ArgumentsReader::put_in_value(char byte, std::string& json) {
  for (held_ += byte; !notation_.value_close.starts_with(held_); held_.erase(0, 1))
    add_to_value(held_[0], json);
  if (held_ != notation_.value_close) return;
  const std::string tag = std::exchange(held_, {});
  if (value_->states.next(value_->state, tag) != States::kDead) {  // within a string of a list or an object
    for (const char part : tag) add_to_value(part, json);
    return;
  }
  if (value_->states.can_end(value_->state)) {
    const std::string_view text = value_->text;
    const size_t first = text.find_first_not_of(" \t\n"), last = text.find_last_not_of(" \t\n");
    json += ValueReader::read(text.substr(first, last + 1 - first), "");
  } else {
    make_string(json);
    json += '"';
  }
  value_.reset();
}

void ArgumentsReader::add_to_value(char byte, std::string& json) {
  if (value_->is_string) return add_to_string(byte, json);
  if (value_->states.is_full()) {
    const BareValue old = std::move(*value_);
    value_.emplace(States(grammar_), States::kDead, old.text);
    value_->state = value_->states.adopt(old.states, old.state);
  }
  value_->text += byte;
  value_->states.start_token();
  value_->state = value_->states.next(value_->state, uint8_t(byte));
  if (value_->state == States::kDead) make_string(json);
}

void ArgumentsReader::make_string(std::string& json) {
  if (std::exchange(value_->is_string, true)) return;
  json += '"';
  for (const char byte : value_->text) add_to_string(byte, json);
}

void ArgumentsReader::add_to_string(char byte, std::string& json) {
  const bool may_be_padding = notation_.own_lines && byte == '\n';
  if (!std::exchange(value_->is_started, true) && may_be_padding) return;
  if (std::exchange(value_->holds_line_break, may_be_padding)) append_escaped(json, '\n');
  if (!may_be_padding) append_escaped(json, byte);
}

}  // namespace plancha::text
