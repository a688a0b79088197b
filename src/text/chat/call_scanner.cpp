#include "text/chat/call_scanner.h"

#include <utility>

#include "text/chat/jinja/json.h"

namespace plancha::text {
namespace {

std::optional<std::string> json_string(const std::string& json) {
  const std::optional<jinja::Value> value = json.starts_with('"') ? jinja::parse_json(json) : std::nullopt;
  return value ? std::optional(value->text()) : std::nullopt;
}

}  // namespace

CallScanner::Status CallScanner::put(char byte) {
  const bool structural = !in_string_;
  if (byte == '"' && !escaped_) in_string_ = !in_string_;
  escaped_ = in_string_ && byte == '\\' && !escaped_;
  if (structural && depth_ <= 1) {
    if (is_blank(byte)) return Status::kOpen;
    if (depth_ == 0) {
      depth_ = 1;
      return byte == '{' ? Status::kOpen : Status::kInvalid;
    }
    if (byte == ':') return end_key();
    if (byte == ',' || byte == '}') return end_member(byte == '}');
    if (byte == '<' || byte == ']') return Status::kInvalid;
    if (byte == '{' && in_arguments() && !name_.empty() && !is_call_) {
      is_call_ = streaming_ = true;
      arguments_.clear();
    }
  }
  if (structural) depth_ += int(byte == '{' || byte == '[') - int(byte == '}' || byte == ']');
  (streaming_ ? arguments_ : piece_) += byte;
  if (depth_ == 1) streaming_ = false;
  return Status::kOpen;
}

std::string CallScanner::take_arguments() { return std::exchange(arguments_, {}); }

CallScanner::Status CallScanner::end_key() {
  key_ = json_string(std::exchange(piece_, {})).value_or("");
  const bool foreign = unmarked_ && !is_call_ && !in_arguments() && key_ != "name" && key_ != "type";
  return key_.empty() || foreign ? Status::kInvalid : Status::kOpen;
}

CallScanner::Status CallScanner::end_member(bool last) {
  const std::string value = std::exchange(piece_, {});
  if (!is_call_ && key_ == "name") name_ = json_string(value).value_or("");
  // Some models write the arguments as a string of JSON.
  if (!is_call_ && in_arguments() && value != "null") arguments_ = json_string(value).value_or(value);
  key_.clear();
  if (!last) return Status::kOpen;
  if (is_call_) return Status::kClosed;
  if (name_.empty() || (unmarked_ && arguments_.empty())) return Status::kInvalid;
  if (arguments_.empty()) arguments_ = "{}";
  is_call_ = true;
  return Status::kClosed;
}

}  // namespace plancha::text
