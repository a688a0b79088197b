#pragma once

#include <httplib.h>

#include <array>
#include <atomic>
#include <chrono>

namespace plancha::server {

/// A client's socket as cpp-httplib reads and writes it. Unlike the library's own, it limits what a request
/// may read, keeps its head as it was sent, and stops waiting for the peer once the server is `overdue`.
class Connection final : public httplib::Stream {
 public:
  Connection(socket_t socket, const std::atomic<bool>& overdue) : socket_(socket), overdue_(overdue) {}

  /// Waits for the first byte of the next request. False if there will be none.
  bool start_request();
  /// The library decodes "%41" in a header as it would in a URL, so a key could be mistaken and a line break
  /// slipped in. These are the headers as they came. Control characters set `malformed`.
  httplib::Headers headers();

  int64_t allowance = 0;  // bytes that this request may still read
  bool malformed = false;
  /// Only once a request has been read to its end; else its body could pass for the next request.
  bool reusable = false;

  // Nothing is marked as overriding, since versions of the library differ in which of these they have.
  // NOLINTBEGIN(modernize-use-override)
  ssize_t read(char* data, size_t size);
  ssize_t write(const char* data, size_t size);
  bool is_readable() const { return !unread_.empty(); }
  bool is_writable() const;
  bool wait_readable() const { return true; }
  bool wait_writable() const { return is_writable(); }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const {}
  socket_t socket() const { return socket_; }
  time_t duration() const { return 0; }
  // NOLINTEND(modernize-use-override)

 private:
  bool fill(std::chrono::seconds patience);

  socket_t socket_;
  const std::atomic<bool>& overdue_;
  std::array<char, 16 << 10> buffer_;
  std::string_view unread_;
  std::string head_;
  bool in_head_ = false;
};

}  // namespace plancha::server
