#pragma once

#include <functional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"

// A plancha::Error is the right answer to bad input. Any other exception, a signal, a sanitizer's report,
// a time-out or a large allocation is a finding.
namespace plancha::fuzz {

/// Each fuzzer defines this.
void test_input(std::string_view input);

/// A text input is several parts with a zero byte between them. Missing ones are empty.
std::vector<std::string> parts_of(std::string_view input, size_t count);

/// Goes on after an Error.
void attempt(const std::function<void()>& work);
/// Reports a finding unless the promise holds.
void require(bool holds, std::string_view promise);

/// Holds `bytes` until the next call.
std::filesystem::path as_file(std::string_view bytes);

void use_tensors(const Tensors& tensors);
void use_tokenizer(const Checkpoint& checkpoint, std::string_view text);
bool is_json(std::string_view text);

}  // namespace plancha::fuzz
