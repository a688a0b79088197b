#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

namespace plancha {

/// The limits of a process's control groups, of version 1 or 2, and of the groups above them.
class ControlGroups {
 public:
  /// `process` is a folder like /proc/self.
  explicit ControlGroups(const std::filesystem::path& process);

  /// The processor quota, rounded up. Empty if there is none.
  std::optional<int64_t> cores() const;
  /// The limit, less what cannot be dropped to make room. Empty if there is none.
  std::optional<int64_t> free_memory() const;

 private:
  std::vector<std::filesystem::path> cpu_, memory_;
};

/// The number after `key` in one of the kernel's tables, or the file's first number if there is no key.
std::optional<int64_t> read_number(const std::filesystem::path& path, std::string_view key = {});

}  // namespace plancha
