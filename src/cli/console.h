#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "base/sizes.h"
#include "cli/progress.h"
#include "plancha/model.h"

// Results go to standard output; everything else goes to standard error.
namespace plancha::cli {

using Json =
    nlohmann::basic_json<nlohmann::ordered_map, std::vector, std::string, bool, int64_t, uint64_t, float>;

/// Writes at once. A full disk is an error.
void write_result(std::string_view text);
std::string json_line(const Json& value);

template <class... Args>
void print_line(std::format_string<Args...> line, Args&&... args) {
  write_result(formatted(line, std::forward<Args>(args)...) + "\n");
}

/// With any control characters of a stranger's names made harmless.
std::string printable(std::string_view text);
/// One such line on standard error.
void note(std::string_view line);
void note_device(const Model& model);

/// While one exists, the first Ctrl-C sets a flag instead of ending the program.
class InterruptScope {
 public:
  InterruptScope();
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

  static bool interrupted();
};

}  // namespace plancha::cli
