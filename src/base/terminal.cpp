#include "base/terminal.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

namespace plancha {

bool input_is_redirected() {
  struct stat status{};
  return fstat(STDIN_FILENO, &status) == 0 &&
         (S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode) || S_ISREG(status.st_mode));
}

bool input_arrives(std::chrono::milliseconds within) {
  pollfd input{STDIN_FILENO, POLLIN, 0};
  return poll(&input, 1, int(within.count())) > 0;
}

int terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void suspend_job() { kill(0, SIGTSTP); }

}  // namespace plancha
