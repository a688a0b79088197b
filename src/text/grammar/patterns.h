#pragma once

#include <optional>

#include "text/grammar/language.h"

namespace plancha::text {

constexpr size_t kMaxPatternBytes = 4096;  // of one that a user gives

/// Dialects disagree on what \d, \w, \s and the dot match past ASCII.
enum class Match {
  kSurely,    // somewhere in the text, in every dialect
  kPossibly,  // somewhere in the text, in any
  kWhole,     // from end to end, in every dialect
};

/// The texts that an ECMAScript regular expression matches.
Language matching(Grammar& grammar, std::string_view pattern, Match match = Match::kSurely);

/// A pattern for strings of a `format`, or none if any string will do. With `any_scheme`, a URI need not be a
/// web address. Throws for a format that is not known.
std::optional<std::string> format_pattern(std::string_view format, bool any_scheme);

}  // namespace plancha::text
