#include "text/stop_filter.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {

// Knuth, Morris and Pratt's search, which never looks at a byte twice.
void StopFilter::Stop::advance(char byte) {
  while (matched > 0 && text[matched] != byte) matched = fallback[matched - 1];
  if (text[matched] == byte) ++matched;
}

StopFilter::StopFilter(const std::vector<std::string>& stops) {
  for (const std::string& text : stops) {
    if (text.empty() || !is_utf8(text)) {
      fail(ErrorKind::kInvalidArgument, "a stop string is empty or not valid UTF-8");
    }
    Stop stop{text, {0}};
    for (const char byte : std::string_view(text).substr(1)) {
      stop.advance(byte);
      stop.fallback.push_back(stop.matched);
    }
    stop.matched = 0;
    stops_.push_back(std::move(stop));
  }
}

std::string StopFilter::push(std::string_view text) {
  size_t pending = held_.size();
  for (const char byte : text) {
    if (stopped_) break;
    held_ += byte;
    pending = 0;
    size_t found = 0;
    for (Stop& stop : stops_) {
      stop.advance(byte);
      pending = std::max(pending, stop.matched);
      if (stop.matched == stop.text.size()) found = std::max(found, stop.matched);
    }
    stopped_ = found > 0;
    held_.resize(held_.size() - found);
  }
  if (stopped_) return finish();
  std::string ready = held_.substr(0, held_.size() - pending);
  held_.erase(0, ready.size());
  return ready;
}

std::string StopFilter::finish() { return std::exchange(held_, {}); }

}  // namespace plancha::text
