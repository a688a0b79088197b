#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace plancha::text {

/// Cuts a stream of text before the first stop string to be completed, wherever its pieces are cut.
class StopFilter {
 public:
  /// An empty stop string, or one that is not UTF-8, is an error.
  explicit StopFilter(const std::vector<std::string>& stops);

  /// The text that can no longer be part of a stop string. Nothing once stopped.
  std::string push(std::string_view text);
  /// What was held back.
  std::string finish();
  bool stopped() const { return stopped_; }

 private:
  struct Stop {
    std::string text;
    std::vector<size_t> fallback;  // for each prefix, the longest shorter one that it ends with
    size_t matched = 0;

    void advance(char byte);
  };

  std::vector<Stop> stops_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace plancha::text
