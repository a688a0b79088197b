#pragma once

#include <optional>

#include "text/grammar.h"

namespace plancha::fuzz {

/// A random text that the grammar takes, if it ends soon.
std::optional<std::string> draw_text(std::shared_ptr<const text::Grammar> grammar, std::string_view seed);

}  // namespace plancha::fuzz
