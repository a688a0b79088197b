#pragma once

#include <deque>
#include <map>

#include "engine/step.h"

namespace plancha::engine {

/// The sequences of one call, among which and the other calls the engine is shared.
struct Client {
  std::deque<SequencePtr> waiting;
  int running = 0;
  int rows = 0;  // a tally of its prompts' rows, for whoever is choosing among clients
};

/// The sequences that wait and those that run. These are in order of precedence: the first of each call,
/// oldest call first, then the second of each, and so on. When room is short, the last gives way.
class Roster {
 public:
  void add(SequencePtr sequence);
  /// Moves a client's first waiting sequence among those that run.
  Sequence& start(Client& client);
  /// Moves a running sequence to the front of its client's queue.
  void send_back(size_t index);
  /// Drops what has ended or has had its last step queued, and restores the order.
  void tidy();
  /// Running sequences notice by themselves that they were stopped; waiting ones need this.
  void drop_stopped_waiting();

  std::map<uint64_t, Client>& clients() { return clients_; }
  int calls() const { return int(clients_.size()); }
  const std::vector<SequencePtr>& running() const { return running_; }
  int64_t waiting() const { return waiting_; }

 private:
  std::map<uint64_t, Client> clients_;  // by Request::call
  std::vector<SequencePtr> running_;
  int64_t waiting_ = 0, starts_ = 0;
};

}  // namespace plancha::engine
