#include "text/stop_filter.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {

// Knuth, Morris and Pratt's search, which never looks at a byte twice.
uint32_t StopFilter::Stop::advance(uint32_t matched, char byte) const {
  while (matched > 0 && text[matched] != byte) matched = fallback[matched - 1];
  return matched + (text[matched] == byte ? 1 : 0);
}

StopFilter::StopFilter(const std::vector<std::string>& texts) : matched_(texts.size()) {
  std::vector<Stop> stops;
  for (const std::string& text : texts) {
    if (text.empty() || !is_utf8(text)) {
      fail(ErrorKind::kInvalidArgument, "a stop string is empty or not valid UTF-8");
    }
    Stop& stop = stops.emplace_back(text, std::vector<uint32_t>(text.size()));
    for (size_t at = 1; at < text.size(); ++at)
      stop.fallback[at] = stop.advance(stop.fallback[at - 1], text[at]);
  }
  stops_ = std::make_shared<const std::vector<Stop>>(std::move(stops));
}

std::string StopFilter::push(std::string_view text) {
  size_t pending = held_.size();
  for (const char byte : text) {
    if (stopped()) break;
    held_ += byte;
    pending = 0;
    for (size_t i = 0; i < matched_.size(); ++i) {
      const Stop& stop = (*stops_)[i];
      const size_t matched = matched_[i] = stop.advance(matched_[i], byte);
      pending = std::max(pending, matched);
      if (matched == stop.text.size() && matched > found_.size()) found_ = stop.text;
    }
    held_.resize(held_.size() - found_.size());
  }
  if (stopped()) return finish();
  std::string ready = held_.substr(0, held_.size() - pending);
  held_.erase(0, ready.size());
  return ready;
}

std::string StopFilter::finish() { return std::exchange(held_, {}); }

}  // namespace plancha::text
