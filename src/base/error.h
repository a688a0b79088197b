#pragma once

#include "base/strings.h"
#include "plancha/error.h"

namespace plancha {

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, std::format_string<Args...> message, Args&&... args) {
  throw Error(kind, formatted(message, std::forward<Args>(args)...));
}

}  // namespace plancha
