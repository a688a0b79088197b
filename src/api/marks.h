#pragma once

#include "text/tokenizer.h"

namespace plancha {

/// engine::Job::marks for a chat's prompt: after the system prompt and tools, before the generation prompt,
/// and before the first reasoning, which templates drop from earlier turns.
std::vector<int> chat_marks(const text::Tokenizer& tokenizer, std::span<const int32_t> prompt,
                            std::string_view reasoning_open);

}  // namespace plancha
