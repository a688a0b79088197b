#include "cli/console.h"

#include <atomic>
#include <csignal>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"

namespace plancha::cli {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

std::atomic<bool> interrupt_seen = false;
bool bar_drawn = false;

std::string printable(std::string_view text) {
  std::string line(text);
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c == 127; }, ' ');
  return line;
}

}  // namespace

void write_result(std::string_view text) {
  clear_progress();
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    fail(ErrorKind::kIo, "cannot write to standard output: {}", std::strerror(errno));
}

std::string json_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

void note(std::string_view line) {
  clear_progress();
  log_line(printable(line));
}

void note_device(const Model& model) { note("running on " + model.info().device); }

void show_progress(const Progress& progress) {
  if (InterruptScope::interrupted()) fail(ErrorKind::kCancelled, "interrupted");
  static const bool terminal = is_terminal(stderr);
  static Clock::time_point last = Clock::now();
  if (progress.total <= 0 || Clock::now() - last < (terminal ? 100ms : 10000ms)) return;
  last = Clock::now();
  const double share = std::clamp(double(progress.done) / double(progress.total), 0.0, 1.0);
  if (!terminal) return note(formatted("{}: {:.0f}%", progress.what, 100 * share));
  constexpr int kWidth = 24;
  const std::string bar(size_t(share * kWidth), '=');
  std::fputs(formatted("\r\033[K[{:{}}] {:3.0f}% {:.46}", bar, kWidth, 100 * share, printable(progress.what))
                 .c_str(),
             stderr);
  bar_drawn = true;
}

void clear_progress() {
  if (std::exchange(bar_drawn, false)) std::fputs("\r\033[K", stderr);
}

std::string human_bytes(double bytes) {
  if (bytes >= 1e9) return formatted("{:.2f} GB", bytes / 1e9);
  return bytes >= 1e6 ? formatted("{:.1f} MB", bytes / 1e6) : formatted("{:.1f} kB", bytes / 1e3);
}

InterruptScope::InterruptScope() {
  std::signal(SIGINT, [](int) {
    interrupt_seen = true;
    std::signal(SIGINT, SIG_DFL);
  });
}

InterruptScope::~InterruptScope() {
  std::signal(SIGINT, SIG_DFL);
  interrupt_seen = false;
}

bool InterruptScope::interrupted() { return interrupt_seen; }

}  // namespace plancha::cli
