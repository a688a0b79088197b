#include "text/chat/exit_matcher.h"

#include <algorithm>

#include "text/chat/arguments_reader.h"

namespace plancha::text {

void ExitMatcher::begin(const Section& section) {
  for (const Exit& exit : section.exits) readings_.push_back({&exit});
}

// After a marker any word is a name, so that the caller can tell the model that there is no such tool.
bool ExitMatcher::may_be_name(const Reading& reading, std::string_view text, bool whole) const {
  const bool is_marked = reading.exit->pattern.find('!', reading.at) == std::string::npos;
  if (is_marked && text.size() <= kMaxWord && std::ranges::all_of(text, is_word_byte)) return true;
  return std::ranges::any_of(layout_.tools, [&](const Tool& tool) {
    return whole ? tool.name == text : tool.name.starts_with(text);
  });
}

void ExitMatcher::advance(Reading reading, char byte, std::vector<Reading>& out) const {
  const std::string& pattern = reading.exit->pattern;
  reading.commits = false;
  for (; reading.at < pattern.size(); ++reading.at, reading.taken = 0) {
    const auto repeat = [&] { ++out.emplace_back(reading).taken; };
    switch (const char sign = pattern[reading.at]) {
      case '(':
        advance({reading.exit, pattern.find(')', reading.at), 0, reading.name}, byte, out);
        break;
      case ')':
        break;
      case '~':
        if (is_blank(byte) && reading.taken < kMaxBlanks) repeat();
        break;
      case '%':
        if (is_word_byte(byte) && reading.taken < kMaxWord) repeat();
        if (reading.taken == 0) return;
        break;
      case '$':
        if (reading.taken == 0) reading.name.clear();
        if (may_be_name(reading, reading.name + byte, false)) {
          repeat();
          out.back().name += byte;
        }
        if (reading.taken == 0 || !may_be_name(reading, reading.name, true)) return;
        break;
      case '@':
        reading.in_arguments = ArgumentsReader::starts_with(layout_.notation, byte);
        if (reading.in_arguments) out.push_back(std::move(reading));
        return;
      default:
        if (sign != byte) return;
        reading.commits = pattern[++reading.at] == '!';
        reading.at += reading.commits;
        out.push_back(std::move(reading));
        return;
    }
  }
}

ExitMatcher::Status ExitMatcher::put(char byte) {
  spare_.clear();
  for (Reading& reading : readings_) advance(std::move(reading), byte, spare_);
  readings_.swap(spare_);
  const auto keep_if_any = [&](bool Reading::* flag) {
    const bool any = std::ranges::any_of(readings_, flag);
    if (any) std::erase_if(readings_, [&](const Reading& reading) { return !(reading.*flag); });
    return any;
  };
  keep_if_any(&Reading::commits);
  return keep_if_any(&Reading::in_arguments) ? Status::kArguments : settle();
}

ExitMatcher::Status ExitMatcher::after_arguments() {
  for (Reading& reading : readings_) {
    ++reading.at;
    reading.in_arguments = false;
  }
  return settle();
}

ExitMatcher::Status ExitMatcher::settle() {
  const auto whole =
      std::ranges::find_if(readings_, [](const Reading& it) { return it.at == it.exit->pattern.size(); });
  if (whole == readings_.end()) return is_open() ? Status::kOpen : Status::kFailed;
  std::iter_swap(readings_.begin(), whole);
  return Status::kMatched;
}

}  // namespace plancha::text
