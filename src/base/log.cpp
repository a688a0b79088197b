#include "base/log.h"

#include <atomic>
#include <cstdio>

#include "base/os.h"

namespace plancha {
namespace {

std::atomic<bool>& verbose_flag() {
  static std::atomic<bool> flag = environment("GRILLY_DEBUG") == "1";
  return flag;
}

}  // namespace

void set_verbose(bool verbose) { verbose_flag() = verbose; }
bool is_verbose() { return verbose_flag(); }
void log_line(std::string_view line) { std::fputs(formatted("plancha: {}\n", line).c_str(), stderr); }

}  // namespace plancha
