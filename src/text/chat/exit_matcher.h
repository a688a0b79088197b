#pragma once

#include "text/reply_layout.h"

namespace plancha::text {

/// Follows a section's exits through a text, a byte at a time, in every way that they can be read.
class ExitMatcher {
 public:
  enum class Status { kOpen, kFailed, kArguments, kMatched };

  explicit ExitMatcher(const ReplyLayout& layout) : layout_(layout) {}

  bool is_open() const { return !readings_.empty(); }
  void begin(const Section& section);
  void reset() { readings_.clear(); }
  /// After kArguments the byte is their first. The caller reads them, and then calls after_arguments.
  Status put(char byte);
  Status after_arguments();

  /// Of the first reading.
  const Exit& exit() const { return *readings_.front().exit; }
  const std::string& name() const { return readings_.front().name; }

 private:
  struct Reading {
    const Exit* exit;
    size_t at = 0;
    int taken = 0;  // bytes, by the sign at that place
    std::string name;
    bool commits = false, in_arguments = false;  // at the last byte
  };

  void advance(Reading reading, char byte, std::vector<Reading>& out) const;
  bool may_be_name(const Reading& reading, std::string_view text, bool whole) const;
  Status settle();

  const ReplyLayout& layout_;
  std::vector<Reading> readings_, spare_;
};

}  // namespace plancha::text
