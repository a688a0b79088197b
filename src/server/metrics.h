#pragma once

#include <array>
#include <mutex>

#include "server/http.h"
#include "server/models.h"

namespace plancha::server {

/// What /metrics reports beside the engines' own counts. Safe from several threads.
class Statistics {
 public:
  /// `route` is one of a fixed few. Only work is timed, and not a look at the server's state.
  void count_request(std::string_view route, int status, std::optional<Clock::duration> time);
  void count_first_token(Clock::duration time);
  /// In Prometheus' text format.
  std::string report(const Models& models) const;

 private:
  struct Histogram {
    static constexpr std::array kBounds = {0.005, 0.01, 0.025, 0.05, 0.1,  0.25, 0.5,
                                           1.0,   2.5,  5.0,   10.0, 30.0, 120.0};
    std::array<int64_t, kBounds.size()> at_most{};
    int64_t count = 0;
    double sum = 0;

    void add(Clock::duration time);
    std::string report(std::string_view name, std::string_view help) const;
  };

  mutable std::mutex mutex_;
  std::map<std::pair<std::string, int>, int64_t> requests_;
  Histogram request_time_, first_token_time_;
};

}  // namespace plancha::server
