#include "base/socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <string>

namespace plancha {
namespace {

bool wait_for(int socket, short event, int patience) {
  pollfd wanted{.fd = socket, .events = event};
  return poll(&wanted, 1, patience) > 0;
}

int64_t outcome(ssize_t count) {
  return count > 0 ? count : count < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : -1;
}

}  // namespace

void allow_rebinding(int socket) {
  const int yes = 1;
  setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
}

void widen_backlog(int socket) { listen(socket, SOMAXCONN); }

int64_t receive_some(int socket, std::span<char> buffer, int patience) {
  if (!wait_for(socket, POLLIN, patience)) return 0;
  return outcome(recv(socket, buffer.data(), buffer.size(), MSG_DONTWAIT));
}

int64_t send_some(int socket, std::string_view bytes, int patience) {
  const auto attempt = [&] {
    return outcome(send(socket, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL));
  };
  const int64_t sent = attempt();
  return sent == 0 && wait_for(socket, POLLOUT, patience) ? attempt() : sent;
}

bool has_hung_up(int socket) {
  char byte = 0;
  return outcome(recv(socket, &byte, 1, MSG_DONTWAIT | MSG_PEEK)) < 0;
}

void close_connection(int socket, int patience) {
  shutdown(socket, SHUT_WR);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(patience);
  std::string unread(1 << 16, '\0');
  while (receive_some(socket, unread, patience) > 0 && std::chrono::steady_clock::now() < deadline) {
  }
  close(socket);
}

}  // namespace plancha
