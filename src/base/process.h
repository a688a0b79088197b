#pragma once

#include <cstdio>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace plancha {

/// A program on PATH, run with no shell, whose output is read as it comes. Destroying this ends it.
class Process {
 public:
  /// Throws kNotFound if there is no such program.
  Process(std::vector<std::string> command, std::string_view input);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  /// Returns how many it filled: all, unless the output has ended.
  size_t read(std::span<std::byte> bytes);
  /// Once the output has ended: waits for the program, and returns whether it succeeded.
  bool wait();
  /// The start of what it wrote to standard error.
  std::string errors() const;

 private:
  using File = std::shared_ptr<std::FILE>;

  File output_, errors_;
  int id_ = 0;  // until it has been waited for
};

}  // namespace plancha
