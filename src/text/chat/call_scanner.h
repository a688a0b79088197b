#pragma once

#include <string>

namespace plancha::text {

inline bool is_blank(char byte) { return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t'; }

/// Reads {"name": ..., "arguments": ...} a byte at a time, with its keys in any order.
class CallScanner {
 public:
  enum class Status { kOpen, kClosed, kInvalid };

  /// Where no marker announces a call, only an object with arguments is one.
  explicit CallScanner(bool unmarked = false) : unmarked_(unmarked) {}

  Status put(char byte);
  /// Once it is, the name is known and the arguments come as they are written.
  bool is_call() const { return is_call_; }
  const std::string& name() const { return name_; }
  /// What has been added to them since the last time.
  std::string take_arguments();
  bool arguments_ended() const { return is_call_ && !streaming_; }

 private:
  Status end_key();
  Status end_member(bool last);
  bool in_arguments() const { return key_ == "arguments" || key_ == "parameters"; }

  bool unmarked_, is_call_ = false, streaming_ = false;
  bool in_string_ = false, escaped_ = false;
  int depth_ = 0;
  std::string piece_;  // of the key or value being read
  std::string key_, name_, arguments_;
};

}  // namespace plancha::text
