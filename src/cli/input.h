#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>

#include "plancha/image.h"

namespace plancha::cli {

/// A UTF-8 text file, or standard input for "-", read a line at a time.
class TextFile {
 public:
  explicit TextFile(const std::string& path);

  /// With its ending, as saved. Empty at the end of the file.
  std::optional<std::string> raw_line();
  /// Without a BOM, and ending in a plain line feed if it has an ending.
  std::optional<std::string> line();

  const std::string& name() const { return name_; }
  int64_t lines_read() const { return lines_read_; }
  int64_t bytes_read() const { return bytes_read_; }
  int64_t size() const { return size_; }  // 0 for a pipe

 private:
  std::string name_;
  std::shared_ptr<std::FILE> file_;
  int64_t lines_read_ = 0, bytes_read_ = 0, size_ = 0;
};

/// All of a TextFile's lines, or if `exact` its raw ones.
std::string read_text(const std::string& path, bool exact = false);

/// Refuses, by its name, a file that is no image or is past the limits.
Image image_argument(const std::string& path);

/// An argument itself, or standard input for "-".
std::string text_argument(const std::string& argument, bool exact = false);

}  // namespace plancha::cli
