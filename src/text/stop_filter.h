#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace plancha::text {

/// Cuts a stream of text before the first stop string to be completed, wherever its pieces are cut.
/// Copies share the strings and their tables.
class StopFilter {
 public:
  /// An empty stop string, or one that is not UTF-8, is an error.
  explicit StopFilter(const std::vector<std::string>& texts);

  /// The text that can no longer be part of a stop string. Nothing once stopped.
  std::string push(std::string_view text);
  /// What was held back.
  std::string finish();
  bool stopped() const { return !found_.empty(); }
  /// The stop string, once there is one.
  const std::string& found() const { return found_; }

 private:
  struct Stop {
    std::string text;
    std::vector<uint32_t> fallback;  // for each prefix, the longest shorter one that it ends with

    uint32_t advance(uint32_t matched, char byte) const;
  };

  std::shared_ptr<const std::vector<Stop>> stops_;
  std::vector<uint32_t> matched_;  // bytes of each
  std::string held_, found_;
};

}  // namespace plancha::text
