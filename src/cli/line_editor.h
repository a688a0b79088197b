#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace plancha::cli {

/// Reads messages from a terminal, with editing and history. A paste is one message, however many lines it
/// has.
class LineEditor {
 public:
  /// Tab completes the commands.
  explicit LineEditor(std::vector<std::string> commands);
  ~LineEditor();

  /// Empty after Ctrl-D. Ctrl-C drops what has been typed, and asks again.
  std::optional<std::string> read();

 private:
  class Keys;
  std::unique_ptr<Keys> keys_;
};

}  // namespace plancha::cli
