#include "cli/console.h"

#include <atomic>
#include <csignal>
#include <cstring>

#include "base/error.h"
#include "base/log.h"

namespace plancha::cli {
namespace {

std::atomic<bool> interrupt_seen = false;

}  // namespace

std::string printable(std::string_view text) {
  std::string line(text);
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c == 127; }, ' ');
  return line;
}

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
