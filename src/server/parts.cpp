#include "server/parts.h"

namespace plancha::server {

void PartWriter::add(const Completion& piece, const Usage& /*usage*/) {
  // Only a call's first piece has an id, and the rest of it precedes any text that came with them.
  for (const ToolCall& call : piece.tool_calls)
    if (call.id.empty()) write(Part::kCall, call.arguments);
  write(Part::kReasoning, piece.reasoning);
  write(Part::kText, piece.content);
  for (const ToolCall& call : piece.tool_calls)
    if (!call.id.empty()) write(Part::kCall, call.arguments, call);
  if (!piece.finish_reason) return;
  finish_reason_ = *piece.finish_reason;
  if (part_) close(*part_, finish_reason_ == FinishReason::kLength);
}

void PartWriter::write(Part::Kind kind, const std::string& text, const ToolCall& call) {
  if (!call.id.empty() || (!text.empty() && (!part_ || part_->kind != kind))) {
    if (part_) close(*part_, false);
    part_ = Part{kind, part_ ? part_->index + 1 : 0, call.id, call.name};
    open(*part_);
  }
  if (text.empty()) return;
  part_->text += text;
  grow(*part_, text);
}

}  // namespace plancha::server
