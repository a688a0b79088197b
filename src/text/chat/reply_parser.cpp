#include "text/chat/reply_parser.h"

#include <algorithm>
#include <random>
#include <utility>

#include "text/chat/call_scanner.h"

namespace plancha::text {
namespace {

constexpr std::string_view kAlphanumeric = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

struct Markers {
  std::string_view open, close;
  char separator;  // between calls that share their markers
};

Markers markers_of(ToolSyntax syntax) {
  switch (syntax) {
    case ToolSyntax::kHermes:
      return {"<tool_call>", "</tool_call>"};
    case ToolSyntax::kLlama:
      return {"<|python_tag|>", "", ';'};
    case ToolSyntax::kMistralList:
      return {"[TOOL_CALLS]", "]", ','};
    case ToolSyntax::kMistralNamed:
      return {"[TOOL_CALLS]"};
    default:
      return {};
  }
}

/// Nine characters, the one length that Mistral's templates take.
std::string new_call_id() {
  std::random_device random;
  std::string id(9, ' ');
  for (char& character : id) character = kAlphanumeric[random() % kAlphanumeric.size()];
  return id;
}

}  // namespace

std::string_view call_opening(ToolSyntax syntax) {
  if (syntax == ToolSyntax::kHermes) return "<tool_call>\n";
  if (syntax == ToolSyntax::kMistralList) return "[TOOL_CALLS][";
  return syntax == ToolSyntax::kLlama ? "" : markers_of(syntax).open;
}

bool is_function_name(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](char c) {
    return c == '_' || c == '-' || c == '.' || kAlphanumeric.find(c) != std::string_view::npos;
  });
}

bool ReplyFormat::is_marker(std::string_view token) const {
  const Markers markers = markers_of(tools);
  if (tools == ToolSyntax::kMistralNamed && (token == "[ARGS]" || token == "[CALL_ID]")) return true;
  return !token.empty() && (token == markers.open || token == markers.close ||
                            reasoning_open.starts_with(token) || token == reasoning_close);
}

/// Works a byte at a time, so that where the text is cut cannot matter.
class ReplyParser::Machine {
 public:
  explicit Machine(ReplyFormat format) : format_(std::move(format)), markers_(markers_of(format_.tools)) {
    put(format_.opening);
  }

  Reply feed(std::string_view text) {
    if (format_.tools == ToolSyntax::kNone && format_.reasoning_open.empty())
      return {.content = std::string(text)};
    put(text);
    return std::exchange(out_, {});
  }

  Reply finish() {
    if (state_ == State::kName || state_ == State::kCall) leave_call();
    if (state_ != State::kAfterCall) write(std::exchange(partial_, {}));
    if (state_ != State::kReasoning && calls_ == 0) out_.content += std::exchange(space_, {});
    return std::exchange(out_, {});
  }

  int calls() const { return format_.parallel_calls ? calls_ : std::min(calls_, 1); }

 private:
  enum class State { kStart, kReasoning, kContent, kName, kCall, kAfterCall };

  void put(std::string_view text) {
    for (const char byte : text) put(byte);
  }

  void put(char byte) {
    switch (state_) {
      case State::kStart:
        return put_at_start(byte);
      case State::kReasoning:
        if (reaches(format_.reasoning_close, byte)) enter(State::kContent);
        return;
      case State::kContent:
        if (format_.tools == ToolSyntax::kLlama && byte == '{' && !has_content_ && partial_.empty()) {
          open_call("");
          return put(byte);
        }
        if (reaches(markers_.open, byte)) open_call(markers_.open);
        return;
      case State::kName:
        return put_in_name(byte);
      case State::kCall:
        raw_ += byte;
        return scan(byte);
      case State::kAfterCall:
        return put_after_call(byte);
    }
  }

  /// White space around a marker belongs to neither side.
  void enter(State state) {
    state_ = state;
    space_.clear();
    partial_.clear();
    after_marker_ = true;
  }

  void resume_content() {
    state_ = State::kContent;
    put(std::exchange(partial_, {}));
  }

  void write(std::string_view text) {
    for (const char byte : text) {
      if (is_blank(byte)) {
        if (!after_marker_) space_ += byte;
        continue;
      }
      after_marker_ = false;
      has_content_ |= state_ != State::kReasoning;
      (state_ == State::kReasoning ? out_.reasoning : out_.content).append(space_) += byte;
      space_.clear();
    }
  }

  /// Whether the byte completes the marker. What can no longer be part of it is written.
  bool reaches(std::string_view marker, char byte) {
    for (partial_ += byte; !marker.starts_with(partial_); partial_.erase(0, 1)) write({partial_.data(), 1});
    if (marker.empty() || partial_ != marker) return false;
    partial_.clear();
    return true;
  }

  void put_at_start(char byte) {
    if (partial_.empty() && is_blank(byte)) return write({&byte, 1});
    partial_ += byte;
    if (partial_ == format_.reasoning_open) return enter(State::kReasoning);
    if (!format_.reasoning_open.starts_with(partial_)) resume_content();
  }

  void open_call(std::string_view marker) {
    const bool mistral =
        format_.tools == ToolSyntax::kMistralList || format_.tools == ToolSyntax::kMistralNamed;
    state_ = mistral ? State::kName : State::kCall;
    scanner_ = CallScanner(format_.tools == ToolSyntax::kLlama);
    raw_ = marker;
    name_.clear();
    announced_ = bare_arguments_ = false;
  }

  /// Mistral's marker is followed by a list of objects, or by a name, perhaps an id, and [ARGS].
  void put_in_name(char byte) {
    if (name_.empty() && byte == '{') {
      state_ = State::kCall;
      return put(byte);
    }
    raw_ += byte;
    if (name_.empty() && (byte == '[' || is_blank(byte))) return;
    name_ += byte;
    if (!name_.ends_with("[ARGS]")) return;
    name_.resize(name_.find('['));
    if (!is_function_name(name_)) return leave_call();
    state_ = State::kCall;
    bare_arguments_ = true;
    for (const char implied : R"({"name": ")" + name_ + R"(", "arguments": )") scan(implied);
  }

  void scan(char byte) {
    const CallScanner::Status status = scanner_.put(byte);
    if (scanner_.is_call()) report_call();
    if (status == CallScanner::Status::kOpen && !(bare_arguments_ && scanner_.arguments_ended())) return;
    leave_call();
    // A call that lacks its last brace runs into its closing marker.
    if (announced_ && status == CallScanner::Status::kInvalid) put(byte);
  }

  void report_call() {
    const bool first = !std::exchange(announced_, true);
    if (first) ++calls_;
    const std::string arguments = scanner_.take_arguments();
    if (calls() < calls_ || (!first && arguments.empty())) return;
    if (first) {
      out_.tool_calls.push_back({calls_ - 1, new_call_id(), scanner_.name()});
    } else if (out_.tool_calls.empty()) {
      out_.tool_calls.push_back({calls_ - 1});
    }
    out_.tool_calls.back().arguments += arguments;
  }

  void leave_call() {
    if (announced_) return enter(State::kAfterCall);
    state_ = State::kContent;
    write(raw_);
  }

  void put_after_call(char byte) {
    if (partial_.empty() && is_blank(byte)) return;
    if (partial_.empty() && byte != 0 && byte == markers_.separator) return open_call({&byte, 1});
    partial_ += byte;
    if (partial_ == markers_.close) return enter(State::kContent);
    if (!markers_.close.starts_with(partial_)) resume_content();
  }

  ReplyFormat format_;
  Markers markers_;
  State state_ = State::kStart;
  Reply out_;
  std::string space_, partial_;  // held back: white space, then what may be the start of a marker
  bool after_marker_ = false, has_content_ = false;

  CallScanner scanner_;
  std::string raw_;  // the call as written, which is content if it proves to be none
  std::string name_;
  bool announced_ = false, bare_arguments_ = false;
  int calls_ = 0;
};

ReplyParser::ReplyParser(ReplyFormat format) : machine_(std::make_unique<Machine>(std::move(format))) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

Reply ReplyParser::feed(std::string_view text) { return machine_->feed(text); }
Reply ReplyParser::finish() { return machine_->finish(); }
int ReplyParser::tool_calls() const { return machine_->calls(); }

}  // namespace plancha::text
