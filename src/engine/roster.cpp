#include "engine/roster.h"

#include <algorithm>

namespace plancha::engine {

void Roster::add(SequencePtr sequence) {
  Client& client = clients_[sequence->request->call()];
  sequence->client = &client;
  client.waiting.push_back(std::move(sequence));
  ++waiting_;
}

Sequence& Roster::start(Client& client) {
  Sequence& sequence = *client.waiting.front();
  sequence.running = true;
  sequence.rank = client.running++;
  sequence.started = ++starts_;
  running_.insert(std::ranges::upper_bound(running_, sequence.precedence(), {}, &Sequence::precedence),
                  std::move(client.waiting.front()));
  client.waiting.pop_front();
  --waiting_;
  return sequence;
}

void Roster::send_back(size_t index) {
  const auto place = running_.begin() + std::ptrdiff_t(index);
  Client& client = *(*place)->client;
  (*place)->running = false;
  client.waiting.push_front(std::move(*place));
  running_.erase(place);
  --client.running;
  ++waiting_;
}

void Roster::tidy() {
  std::erase_if(running_, [](const SequencePtr& it) { return it->done || !it->running; });
  for (auto& [call, client] : clients_) {
    client.running = 0;
    for (; !client.waiting.empty() && client.waiting.front()->done; --waiting_) client.waiting.pop_front();
  }
  for (const SequencePtr& sequence : running_) sequence->rank = sequence->client->running++;
  if (!std::ranges::is_sorted(running_, {}, &Sequence::precedence))
    std::ranges::sort(running_, {}, &Sequence::precedence);
  std::erase_if(clients_, [](const auto& it) { return it.second.running == 0 && it.second.waiting.empty(); });
}

void Roster::drop_stopped_waiting() {
  for (auto& [call, client] : clients_) {
    for (const SequencePtr& sequence : client.waiting) sequence->done |= sequence->stopped();
    waiting_ -= int64_t(std::erase_if(client.waiting, [](const SequencePtr& it) { return it->done; }));
  }
}

}  // namespace plancha::engine
