#pragma once

#include "server/generation.h"

namespace plancha::server {

/// A stretch of one kind in a reply: Anthropic's content block, or an output item of Responses.
struct Part {
  enum Kind { kReasoning, kText, kCall };

  Kind kind;
  int index;
  std::string call_id, name;
  std::string text;  // a call's arguments
};

/// For APIs that open each part, add to it and close it, one after another.
class PartWriter : public Writer {
 public:
  void add(const Completion& piece, const Usage& usage) override;

 protected:
  virtual void open(const Part& part) = 0;
  virtual void grow(const Part& part, const std::string& text) = 0;
  /// `cut` by the limit on tokens.
  virtual void close(const Part& part, bool cut) = 0;

  FinishReason finish_reason_ = FinishReason::kStop;

 private:
  void write(Part::Kind kind, const std::string& text, const ToolCall& call = {});

  std::optional<Part> part_;
};

}  // namespace plancha::server
