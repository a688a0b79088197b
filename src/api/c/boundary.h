#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "plancha/plancha.h"
#include "plancha/tokenizer.h"

struct plancha_result {
  std::string json = "null";
  std::vector<std::string> texts;
  std::vector<plancha::Tokens> tokens;
  std::vector<plancha::Matrix> matrices;
};

struct plancha_tokenizer : plancha::Tokenizer {};

// Turns C's pointers into C++ values, and exceptions into status codes.
namespace plancha::c {

/// Inside a catch block: keeps the exception's message for plancha_last_error.
plancha_status current_status() noexcept;

template <class T>
T* required(T* pointer, std::string_view name) {
  if (!pointer) fail(ErrorKind::kInvalidArgument, "{} is null", name);
  return pointer;
}

template <class Work>
plancha_status guard(Work work) noexcept {
  try {
    work();
    return PLANCHA_OK;
  } catch (...) {
    return current_status();
  }
}

/// Hands the caller a T of what `make` returns.
template <class T, class Make>
plancha_status hand_out(T** out, Make make) noexcept {
  return guard([&] {
    *required(out, "the last parameter") = nullptr;
    *out = new T{make()};
  });
}

template <class T>
std::span<const T> list(const T* items, size_t count, std::string_view name) {
  return {count ? required(items, name) : nullptr, count};
}

std::vector<std::string> read_texts(const char* const* texts, const size_t* sizes, size_t count);
std::vector<Tokens> read_sequences(const int32_t* tokens, const size_t* lengths, size_t count);
std::vector<Array> read_arrays(const plancha_array* arrays, size_t count);
std::vector<Image> read_images(const plancha_image* images, size_t count);

struct Listener {
  plancha_callback callback;
  void* user;

  /// Throws kCancelled if the callback asks.
  void tell(plancha_event event) const;
  ProgressCallback progress() const;
};

}  // namespace plancha::c
