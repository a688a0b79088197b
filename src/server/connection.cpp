#include "server/connection.h"

#include <algorithm>
#include <ranges>

#include "base/socket.h"

namespace plancha::server {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int64_t kMaxHeadBytes = 64 << 10;
constexpr auto kStallTime = 30s;        // that a peer may take to send or accept the next byte
constexpr auto kIdleTime = 75s;         // longer than clients and proxies keep a connection, so they close it
constexpr int kWaitMilliseconds = 200;  // between looks at whether the server is overdue

std::string trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t")));
  return std::string(text.substr(0, text.find_last_not_of(" \t") + 1));
}

}  // namespace

bool Connection::fill(std::chrono::seconds patience) {
  for (const auto deadline = Clock::now() + patience; unread_.empty();) {
    if (overdue_ || Clock::now() > deadline) return false;
    const int64_t count = receive_some(socket_, buffer_, kWaitMilliseconds);
    if (count < 0) return false;
    unread_ = {buffer_.data(), size_t(count)};
  }
  return true;
}

bool Connection::start_request() {
  allowance = kMaxHeadBytes;
  malformed = reusable = false;
  head_.clear();
  in_head_ = true;
  return fill(kIdleTime);
}

ssize_t Connection::read(char* data, size_t size) {
  if (allowance <= 0 || !fill(kStallTime)) return -1;
  const size_t count = unread_.copy(data, size);
  unread_.remove_prefix(count);
  allowance -= int64_t(count);
  if (in_head_) head_.append(data, count);
  return ssize_t(count);
}

ssize_t Connection::write(const char* data, size_t size) {
  auto deadline = Clock::now() + kStallTime;
  for (std::string_view rest(data, size); !rest.empty();) {
    const int64_t count = send_some(socket_, rest, kWaitMilliseconds);
    if (count < 0 || (count == 0 && (overdue_ || Clock::now() > deadline))) return -1;
    if (count > 0) deadline = Clock::now() + kStallTime;
    rest.remove_prefix(count);
  }
  return ssize_t(size);
}

bool Connection::is_writable() const { return !has_hung_up(socket_); }

httplib::Headers Connection::headers() {
  in_head_ = false;
  const auto is_control = [](uint8_t byte) { return byte < ' ' && byte != '\t'; };
  httplib::Headers headers;
  for (const auto part : head_ | std::views::split(std::string_view("\r\n")) | std::views::drop(1)) {
    const std::string_view line(part);
    if (std::ranges::any_of(line, is_control)) {
      malformed = true;
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      headers.emplace(std::string(line.substr(0, colon)), trimmed(line.substr(colon + 1)));
    }
  }
  return headers;
}

}  // namespace plancha::server
