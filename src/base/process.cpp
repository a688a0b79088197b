#include "base/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "base/error.h"
#include "base/os.h"

namespace plancha {
namespace {

constexpr size_t kMostErrorBytes = 1 << 20;

[[noreturn]] void fail_to(std::string_view action, int code = errno) {
  const ErrorKind kind = code == ENOENT   ? ErrorKind::kNotFound
                         : code == ENOMEM ? ErrorKind::kOutOfMemory
                                          : ErrorKind::kIo;
  fail(kind, "cannot {}: {}", action, std::strerror(code));
}

std::shared_ptr<std::FILE> owned_stream(std::FILE* file, std::string_view what) {
  if (!file) fail_to(formatted("create {}", what));
  return {file, std::fclose};
}

}  // namespace

Process::Process(std::vector<std::string> command, std::string_view input)
    : errors_(owned_stream(std::tmpfile(), "a temporary file")) {
  const File given = owned_stream(std::tmpfile(), "a temporary file");
  if (pwrite(fileno(given.get()), input.data(), input.size(), 0) != std::ssize(input))
    fail_to("write a temporary file");
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_to("create a pipe");
  output_ = owned_stream(fdopen(ends[0], "r"), "a pipe");
  const File written = owned_stream(fdopen(ends[1], "w"), "a pipe");
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  int next = 0;
  for (const File& stream : {given, written, errors_})
    posix_spawn_file_actions_adddup2(&actions, fileno(stream.get()), next++);
  posix_spawn_file_actions_addclosefrom_np(&actions, next);  // a server's sockets among them
  const int code = posix_spawnp(&id_, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (code != 0) fail_to("run " + command[0], code);
}

Process::~Process() {
  if (id_ != 0) kill(id_, SIGKILL);
  wait();
}

size_t Process::read(std::span<std::byte> bytes) {
  size_t filled = 0;
  while (filled < bytes.size()) {
    const ssize_t count = ::read(fileno(output_.get()), &bytes[filled], bytes.size() - filled);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) fail_to("read a program's output");
    filled += std::max<ssize_t>(count, 0);
  }
  return filled;
}

bool Process::wait() {
  int status = 0;
  while (id_ != 0 && waitpid(id_, &status, 0) < 0 && errno == EINTR) {
  }
  id_ = 0;
  return status == 0;
}

std::string Process::errors() const {
  std::string text(kMostErrorBytes, '\0');
  text.resize(std::max<ssize_t>(pread(fileno(errors_.get()), text.data(), text.size(), 0), 0));
  return text;
}

ProgramResult run_program(std::vector<std::string> command, std::string_view input) {
  Process process(std::move(command), input);
  std::string output;
  std::array<char, 4096> piece{};
  while (const size_t count = process.read(std::as_writable_bytes(std::span(piece))))
    output.append(piece.data(), count);
  return {process.wait(), std::move(output), process.errors()};
}

}  // namespace plancha
