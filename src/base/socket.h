#pragma once

#include <cstdint>
#include <span>
#include <string_view>

// The operating system's sockets, for the server. Times are in milliseconds.
namespace plancha {

/// Lets a port be bound again at once after a restart, but not by two servers together.
void allow_rebinding(int socket);
/// Lets as many connections wait on a listening socket as the system allows.
void widen_backlog(int socket);

/// These two move what they can within the time, and return how many bytes: 0 if the time ran out, and -1 if
/// the connection has ended.
int64_t receive_some(int socket, std::span<char> buffer, int patience);
int64_t send_some(int socket, std::string_view bytes, int patience);

/// Whether the peer has closed the connection, with nothing left to read.
bool has_hung_up(int socket);
/// First reads away what the peer still sends, for at most `patience`: closing on unread bytes resets the
/// connection, and the peer may then lose the last answer.
void close_connection(int socket, int patience);

}  // namespace plancha
