#pragma once

#include "base/strings.h"

// Lines on standard error. Prompts and replies never go here.
namespace plancha {

/// Verbose starts on if GRILLY_DEBUG=1.
void set_verbose(bool verbose);
bool is_verbose();
void log_line(std::string_view line);

template <class... Args>
void log_info(std::format_string<Args...> message, Args&&... args) {
  log_line(formatted(message, std::forward<Args>(args)...));
}

template <class... Args>
void log_debug(std::format_string<Args...> message, Args&&... args) {
  if (is_verbose()) log_line(formatted(message, std::forward<Args>(args)...));
}

}  // namespace plancha
