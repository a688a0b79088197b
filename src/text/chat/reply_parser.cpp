#include "text/chat/reply_parser.h"

#include <random>
#include <utility>

#include "text/chat/arguments_reader.h"
#include "text/chat/exit_matcher.h"

namespace plancha::text {
namespace {

/// Nine characters, the one length that Mistral's templates take.
std::string new_call_id() {
  constexpr std::string_view kAlphanumeric = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  std::random_device random;
  std::string id(9, ' ');
  for (char& character : id) character = kAlphanumeric[random() % kAlphanumeric.size()];
  return id;
}

}  // namespace

/// Works a byte at a time, so that where the text is cut cannot matter.
class ReplyParser::Machine {
 public:
  explicit Machine(std::shared_ptr<const ReplyFormat> format)
      : format_(std::move(format)), layout_(format_->layout), exits_(layout_), section_(layout_.start) {
    after_marker_ = section().kind == Section::Kind::kReasoning;
  }

  Reply feed(std::string_view text) {
    if (layout_.sections[layout_.start].exits.empty()) return {.content = std::string(text)};
    text_ += text;
    run();
    text_.erase(0, settled_);
    at_ -= std::exchange(settled_, 0);
    return std::exchange(out_, {});
  }

  Reply finish() {
    if (in_draft_) {
      const size_t draft = settled_;
      enter(section().exits[0].to);
      at_ = settled_ = draft;
      run();
    }
    // What is left of a call's end or of a header is dropped.
    while (settled_ < text_.size() && !announced_ && !layout_.has_headers) {
      give_up();
      run();
    }
    if (section().kind != Section::Kind::kReasoning && calls_ == 0) out_.content += std::exchange(space_, {});
    return std::exchange(out_, {});
  }

  int calls() const { return calls_; }

 private:
  const Section& section() const { return layout_.sections[section_]; }

  void run() {
    while (at_ < text_.size()) {
      const char byte = text_[at_++];
      in_draft_ ? put_in_draft() : arguments_ ? put_in_arguments(byte) : put_in_pattern(byte);
    }
  }

  void put_in_pattern(char byte) {
    if (!exits_.is_open()) exits_.begin(section());
    const ExitMatcher::Status status = exits_.put(byte);
    if (status == ExitMatcher::Status::kFailed) return give_up();
    if (status == ExitMatcher::Status::kMatched) return take_exit();
    if (status != ExitMatcher::Status::kArguments) return;
    in_draft_ = layout_.is_free && section().kind == Section::Kind::kReasoning;
    if (in_draft_) return;
    after_call_ = exits_.exit().to;
    arguments_.emplace(layout_.notation, *format_->grammar, exits_.name());
    if (!exits_.name().empty()) announce();
    put_in_arguments(byte);
  }

  /// A call within reasoning is only a thought of one, unless the reasoning is never closed.
  void put_in_draft() {
    const Exit& close = section().exits[0];
    const std::string_view draft = std::string_view(text_).substr(settled_, at_ - settled_);
    if (!draft.ends_with(close.pattern)) return;
    write(draft.substr(0, draft.size() - close.pattern.size()));
    enter(close.to);
  }

  void put_in_arguments(char byte) {
    const bool last = arguments_->put(byte, json_);
    if (announced_) report();
    if (!last) return;
    arguments_.reset();
    if (exits_.after_arguments() == ExitMatcher::Status::kMatched) take_exit();
  }

  void announce() {
    announced_ = true;
    out_.tool_calls.push_back({calls_++, new_call_id(), exits_.name()});
    report();
  }

  void report() {
    settled_ = at_;
    if (json_.empty()) return;
    if (out_.tool_calls.empty()) out_.tool_calls.push_back({calls_ - 1});
    out_.tool_calls.back().arguments += json_;
    json_.clear();
  }

  void take_exit() {
    if (after_call_ && !announced_) announce();  // its name came last
    enter(exits_.exit().to);
  }

  /// White space around a marker belongs to neither side.
  void enter(int section) {
    section_ = section;
    settled_ = at_;
    space_.clear();
    after_marker_ = true;
    forget_pattern();
  }

  void forget_pattern() {
    exits_.reset();
    arguments_.reset();
    after_call_.reset();
    json_.clear();
    announced_ = in_draft_ = false;
  }

  /// No exit starts at the first byte that is held back.
  void give_up() {
    const Section::Kind kind = section().kind;
    if (announced_) {
      at_ = settled_;
      return enter(*after_call_);
    }
    if (kind == Section::Kind::kGap || kind == Section::Kind::kMarkers) {
      if (std::exchange(section_, section().otherwise) == section_) ++settled_;
    } else {
      const size_t size = after_call_ ? at_ - settled_ : 1;  // arguments are not read twice
      write(std::string_view(text_).substr(std::exchange(settled_, settled_ + size), size));
    }
    at_ = settled_;
    forget_pattern();
  }

  void write(std::string_view text) {
    for (const char byte : text) {
      if (is_blank(byte)) {
        if (!after_marker_) space_ += byte;
        continue;
      }
      after_marker_ = false;
      (section().kind == Section::Kind::kReasoning ? out_.reasoning : out_.content).append(space_) += byte;
      space_.clear();
    }
  }

  std::shared_ptr<const ReplyFormat> format_;
  const ReplyLayout& layout_;
  ExitMatcher exits_;
  int section_;
  Reply out_;
  std::string text_;
  size_t settled_ = 0, at_ = 0;  // in text_: what lies between may be an exit
  std::string space_;            // held back, in case a marker follows
  bool after_marker_ = false, in_draft_ = false;

  std::optional<ArgumentsReader> arguments_;
  std::optional<int> after_call_;  // the section, from a call's arguments to its end
  std::string json_;
  bool announced_ = false;
  int calls_ = 0;
};

ReplyParser::ReplyParser(std::shared_ptr<const ReplyFormat> format)
    : machine_(std::make_unique<Machine>(std::move(format))) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

Reply ReplyParser::feed(std::string_view text) { return machine_->feed(text); }
Reply ReplyParser::finish() { return machine_->finish(); }
int ReplyParser::tool_calls() const { return machine_->calls(); }

}  // namespace plancha::text
