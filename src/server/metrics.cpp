#include "server/metrics.h"

#include "base/strings.h"

namespace plancha::server {
namespace {

struct Series {
  std::string_view name, help;
  int64_t Metrics::* value;
};

constexpr Series kSeries[] = {
    {"sequences_running", "Sequences in the batch.", &Metrics::running},
    {"sequences_waiting", "Sequences in the queue.", &Metrics::waiting},
    {"cache_pages_in_use", "Pages that sequences hold.", &Metrics::pages_in_use},
    {"cache_pages_idle", "Pages kept for their prefixes.", &Metrics::pages_cached},
    {"cache_pages_allocated", "Pages in device memory.", &Metrics::pages_allocated},
    {"cache_page_bytes", "The size of a page.", &Metrics::page_bytes},
    {"steps_total", "Batches run.", &Metrics::steps},
    {"prompt_tokens_total", "Tokens of prompts.", &Metrics::prompt_tokens},
    {"cached_tokens_total", "Tokens of prompts found in the cache.", &Metrics::cached_tokens},
    {"generated_tokens_total", "Tokens generated.", &Metrics::generated_tokens},
    {"drafted_tokens_total", "Tokens proposed by speculation.", &Metrics::drafted_tokens},
    {"accepted_tokens_total", "Proposed tokens that were right.", &Metrics::accepted_tokens},
    {"preemptions_total", "Sequences paused because the cache was full.", &Metrics::preemptions},
    {"encoded_images_total", "Images read by the vision tower.", &Metrics::encoded_images},
    {"reloads_total", "Loads after a device's failure.", &Metrics::reloads},
};

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
  return formatted("# HELP plancha_{0} {1}\n# TYPE plancha_{0} {2}\n", name, help, type);
}

std::string label_text(std::string_view text) {
  std::string escaped;
  for (const char byte : text) {
    if (byte == '\\' || byte == '"' || byte == '\n') escaped += '\\';
    escaped += byte == '\n' ? 'n' : byte;
  }
  return escaped;
}

}  // namespace

void Statistics::Histogram::add(Clock::duration time) {
  const double seconds = std::chrono::duration<double>(time).count();
  for (size_t i = 0; i < kBounds.size(); ++i) at_most[i] += int(seconds <= kBounds[i]);
  ++count;
  sum += seconds;
}

std::string Statistics::Histogram::report(std::string_view name, std::string_view help) const {
  std::string text = heading(name, "histogram", help);
  for (size_t i = 0; i < kBounds.size(); ++i)
    text += formatted("plancha_{}_bucket{{le=\"{}\"}} {}\n", name, kBounds[i], at_most[i]);
  return text +
         formatted("plancha_{0}_bucket{{le=\"+Inf\"}} {1}\nplancha_{0}_sum {2}\nplancha_{0}_count {1}\n",
                   name, count, sum);
}

void Statistics::count_request(std::string_view route, int status, std::optional<Clock::duration> time) {
  const std::lock_guard lock(mutex_);
  ++requests_[{std::string(route), status}];
  if (status == 200 && time) request_time_.add(*time);
}

void Statistics::count_first_token(Clock::duration time) {
  const std::lock_guard lock(mutex_);
  first_token_time_.add(time);
}

std::string Statistics::report(const Models& models) const {
  std::map<std::string, Metrics> engines;
  for (const ResidentModel& served : models.loaded()) engines[label_text(served.name)] = served.metrics;
  std::string text = heading("healthy", "gauge", "1 unless the model's device has failed.");
  for (const auto& [name, metrics] : engines)
    text += formatted("plancha_healthy{{model=\"{}\"}} {:d}\n", name, metrics.healthy);
  for (const Series& series : kSeries) {
    text += heading(series.name, series.name.ends_with("_total") ? "counter" : "gauge", series.help);
    for (const auto& [name, metrics] : engines)
      text += formatted("plancha_{}{{model=\"{}\"}} {}\n", series.name, name, metrics.*series.value);
  }
  const std::lock_guard lock(mutex_);
  text += heading("requests_total", "counter", "HTTP requests answered.");
  for (const auto& [key, count] : requests_) {
    text +=
        formatted("plancha_requests_total{{route=\"{}\",status=\"{}\"}} {}\n", key.first, key.second, count);
  }
  return text + request_time_.report("request_seconds", "Time to the end of a model's answer.") +
         first_token_time_.report("first_token_seconds", "Time to the first generated text.");
}

}  // namespace plancha::server
