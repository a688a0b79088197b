#pragma once

#include <memory>

#include "plancha/chat.h"
#include "text/grammar.h"

namespace plancha::text {

/// A reply's layout, and the grammar that was compiled from it.
struct ReplyFormat {
  /// `answer` is the caller's grammar for the content, if the layout has a place for one.
  explicit ReplyFormat(ReplyLayout sections, std::shared_ptr<const Grammar> answer = {})
      : layout(std::move(sections)),
        grammar(compile_reply(layout, std::move(answer))),
        markers(layout.markers()) {}

  /// Whether this special token must reach the parser as text; the others are skipped as usual.
  bool is_marker(std::string_view token) const { return !token.empty() && markers.contains(token); }

  ReplyLayout layout;
  std::shared_ptr<const Grammar> grammar;  // null if nothing holds the reply
  std::string markers;
};

/// Splits generated text into content, reasoning and tool calls as it arrives, in linear time. The pieces
/// join to the same reply however the text is cut. What only looks like the start of a call is content.
class ReplyParser {
 public:
  explicit ReplyParser(std::shared_ptr<const ReplyFormat> format);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  /// Takes valid UTF-8, and holds back what may yet become a marker.
  Reply feed(std::string_view text);
  /// What was held back.
  Reply finish();
  /// If any, a reply that stopped by itself has the finish reason "tool_calls".
  int tool_calls() const;

 private:
  class Machine;
  std::unique_ptr<Machine> machine_;
};

}  // namespace plancha::text
