#pragma once

#include <functional>
#include <string_view>

#include "checkpoint/config.h"

namespace plancha::text {

using Found = std::function<void(size_t begin, size_t end)>;
/// Reports matches in valid UTF-8, from left to right and without overlap.
using Pattern = std::function<void(std::string_view text, const Found& found)>;

Pattern literal_pattern(std::string_view literal);
/// In Oniguruma's syntax, as tokenizer.json has them.
Pattern regex_pattern(std::string_view regex);
/// {"String": ...} or {"Regex": ...}; or our own {"Strings": [...]}, which matches the longest.
Pattern read_pattern(const Config& pattern);
/// Matches single characters.
Pattern character_pattern(bool (*matches)(char32_t));

/// What \w matches in Rust's regular expressions.
constexpr std::string_view kWordCharacters = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D})";

}  // namespace plancha::text
