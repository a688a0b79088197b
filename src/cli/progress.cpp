#include "cli/progress.h"

#include <cmath>
#include <deque>

#include "base/error.h"
#include "base/os.h"
#include "base/terminal.h"
#include "cli/console.h"

namespace plancha::cli {
namespace {

using namespace std::chrono_literals;

bool bar_drawn = false;

std::string human_time(double seconds) {
  const auto whole = int64_t(std::ceil(seconds));
  if (whole < 60) return formatted("{} s", whole);
  return whole < 3600 ? formatted("{} min {:02} s", whole / 60, whole % 60)
                      : formatted("{} h {:02} min", whole / 3600, whole / 60 % 60);
}

// The pace of the last ten seconds, so that neither what was resumed nor a slow start counts for long.
class Pace {
 public:
  using Clock = std::chrono::steady_clock;

  /// Units a second; 0 until that is known.
  double update(const Progress& progress) {
    const Clock::time_point now = Clock::now();
    if (std::exchange(what_, progress.what) != progress.what) samples_.clear();
    if (samples_.empty() || now - samples_.back().first >= 100ms) samples_.emplace_back(now, progress.done);
    while (samples_.size() > 2 && now - samples_[1].first > 10s) samples_.pop_front();
    const std::chrono::duration<double> time = now - samples_.front().first;
    return time < 200ms ? 0 : double(progress.done - samples_.front().second) / time.count();
  }

 private:
  std::string what_;
  std::deque<std::pair<Clock::time_point, int64_t>> samples_;
};

// The figures come first for room, then the name, and the bar takes what is left.
void draw_bar(const std::string& name, double share, const std::string& figures) {
  constexpr int kNarrowest = 8, kWidest = 24, kLongestFigures = 47;
  const int columns = terminal_columns() - 1;  // a line that wraps cannot be drawn over
  const int room =
      std::max(columns - 1 - std::max(int(figures.size()), std::min(kLongestFigures, columns / 3 * 2)), 0);
  const int width = std::min(room - int(name.size()) - 3, kWidest);
  const std::string start =
      width < kNarrowest ? formatted("{:.{}}", name, room)
                         : formatted("{} [{:{}}]", name, std::string(size_t(share * width), '='), width);
  std::fputs(formatted("\r{:.{}}\033[K", start + " " + figures, columns).c_str(), stderr);
  bar_drawn = true;
}

void show(const Progress& progress, bool in_bytes) {
  if (InterruptScope::interrupted()) fail(ErrorKind::kCancelled, "interrupted");
  static const bool terminal = is_terminal(stderr);
  static Pace::Clock::time_point last = Pace::Clock::now();
  static Pace pace;
  if (progress.total <= 0) return;
  const double rate = pace.update(progress);
  if (Pace::Clock::now() - last < (terminal ? 100ms : 10000ms)) return;
  last = Pace::Clock::now();
  const double share = std::clamp(double(progress.done) / double(progress.total), 0.0, 1.0);
  std::string figures = formatted("{:3}%", int(100 * share));
  if (in_bytes) figures += formatted(" of {}", human_bytes(double(progress.total)));
  if (rate > 0 && share < 1) {
    if (in_bytes) figures += formatted(", {}/s", human_bytes(rate));
    figures += formatted(", {} left", human_time(double(progress.total - progress.done) / rate));
  }
  terminal ? draw_bar(printable(progress.what), share, figures)
           : note(formatted("{}: {}", progress.what, figures));
}

}  // namespace

void show_progress(const Progress& progress) { show(progress, false); }

void show_transfer(const Progress& progress) { show(progress, true); }

void clear_progress() {
  if (std::exchange(bar_drawn, false)) std::fputs("\r\033[K", stderr);
}

}  // namespace plancha::cli
