#include "base/nearest.h"

#include <algorithm>
#include <vector>

#include "base/strings.h"

namespace plancha {
namespace {

// Letters that are added, dropped, changed or swapped with the next.
size_t slips_between(std::string_view a, std::string_view b) {
  std::vector slips(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& best = slips[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      best = std::min(
          {slips[i - 1][j] + 1, slips[i][j - 1] + 1, slips[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        best = std::min(best, slips[i - 2][j - 2] + 1);
    }
  }
  return slips.back().back();
}

}  // namespace

std::optional<std::string> nearest(std::string_view typed, std::span<const std::string> names) {
  constexpr size_t kLongest = 300, kMostSlips = 4, kShortestPart = 3;
  if (typed.size() > kLongest) return std::nullopt;
  const std::string word = lower_case(typed);
  const size_t allowed = std::clamp<size_t>(word.size() / 4, 1, kMostSlips);
  std::optional<std::string> best;
  size_t fewest = SIZE_MAX;
  for (const std::string& name : names) {
    const std::string other = lower_case(name);
    const size_t slips = slips_between(word, other);
    if (slips < fewest && (slips <= allowed || (word.size() >= kShortestPart && other.contains(word)))) {
      best = name;
      fewest = slips;
    }
  }
  return best;
}

}  // namespace plancha
