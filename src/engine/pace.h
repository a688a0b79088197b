#pragma once

#include "backends/device.h"
#include "models/network.h"

namespace plancha::engine {

/// How many rows a step may have. Nothing can join a step or stop it, so on the CPU, where a full one can
/// take many seconds, it is also held to an amount of arithmetic. No clock is read, so a run repeats exactly.
class Pace {
 public:
  Pace(const models::Network& network, const DeviceDescription& device);

  bool on_host() const { return on_host_; }
  /// What keeps the device busy.
  int most_rows() const { return most_rows_; }
  /// For rows that follow `depth` tokens. A step is `shared` if there are several requests, and `streams` if
  /// sequences wait on it for their next token.
  int rows(int depth, bool shared, bool streams) const;

 private:
  struct Keys {
    int window;
    int64_t products;  // for each key that a row sees
  };

  bool on_host_;
  int most_rows_;
  int64_t row_products_ = 1;  // with the matrices
  std::vector<Keys> attentions_;
};

}  // namespace plancha::engine
