#include "base/os.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pwd.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <limits>

#include "base/arithmetic.h"
#include "base/cgroup.h"
#include "base/error.h"

namespace plancha {
namespace {

[[noreturn]] void fail_on(const std::filesystem::path& path, const char* action, int code = errno) {
  const ErrorKind kind = code == ENOENT   ? ErrorKind::kNotFound
                         : code == ENOMEM ? ErrorKind::kOutOfMemory
                                          : ErrorKind::kIo;
  fail(kind, "cannot {} {}: {}", action, path.string(), std::strerror(code));
}

const ControlGroups& control_groups() {
  static const auto* groups = new ControlGroups("/proc/self");  // threads may outlive static objects
  return *groups;
}

// Of this process's user if the name is empty.
std::optional<std::string> home_folder(const std::string& user) {
  if (auto home = environment("HOME"); home && user.empty()) return home;
  passwd entry{}, *found = nullptr;
  std::string strings(1 << 16, '\0');
  user.empty() ? getpwuid_r(getuid(), &entry, strings.data(), strings.size(), &found)
               : getpwnam_r(user.c_str(), &entry, strings.data(), strings.size(), &found);
  return found ? std::optional<std::string>(found->pw_dir) : std::nullopt;
}

// Lets nobody use the new file who could not use the old one.
void copy_permissions(const std::filesystem::path& old_path, const struct stat& old, int descriptor) {
  if (fchown(descriptor, old.st_uid, old.st_gid) != 0 && fchown(descriptor, -1, old.st_gid) != 0) {
    fchmod(descriptor, old.st_mode & 0707);
    return;
  }
  constexpr const char* kAccessList = "system.posix_acl_access";
  std::string list(1 << 16, '\0');
  const ssize_t size = getxattr(old_path.c_str(), kAccessList, list.data(), list.size());
  size > 0 ? fsetxattr(descriptor, kAccessList, list.data(), size, 0) : fremovexattr(descriptor, kAccessList);
  fchmod(descriptor, old.st_mode & 0777);
}

}  // namespace

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  return value && *value ? std::optional<std::string>(value) : std::nullopt;
}

std::filesystem::path expand_path(std::string path) {
  if (path.starts_with('~')) {
    const size_t end = std::min(path.find('/'), path.size());
    if (const auto home = home_folder(path.substr(1, end - 1))) path.replace(0, end, *home);
  }
  for (size_t at = 0; (at = path.find('$', at)) != path.npos;) {
    const bool braced = path[at + 1] == '{';
    const size_t start = at + 1 + braced;
    size_t end = start;
    while (std::isalnum(uint8_t(path[end])) || path[end] == '_') ++end;
    const char* value =
        braced && path[end] != '}' ? nullptr : std::getenv(path.substr(start, end - start).c_str());
    if (value) path.replace(at, end + braced - at, value);
    at += value ? std::strlen(value) : 1;
  }
  return path;
}

std::filesystem::path user_cache_folder() {
  return expand_path(environment("XDG_CACHE_HOME").value_or("~/.cache"));
}

int usable_cores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  static const int64_t quota = control_groups().cores().value_or(CPU_SETSIZE);
  return int(std::min<int64_t>(cores, quota));
}

int64_t available_memory() {
  int64_t bytes = control_groups().free_memory().value_or(std::numeric_limits<int64_t>::max());
  if (const auto kibibytes = read_number("/proc/meminfo", "MemAvailable:"))
    bytes = std::min(bytes, *kibibytes * 1024);
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
    bytes = std::min(
        bytes, int64_t(limit.rlim_cur) - read_number("/proc/self/status", "VmSize:").value_or(0) * 1024);
  return std::max<int64_t>(bytes, 0);
}

void* library_function(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  return handle ? dlsym(handle, name) : nullptr;
}

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);)
    if (line.starts_with("model name")) return line.substr(line.find(": ") + 2);
  return "CPU";
}

std::tm local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  return local;
}

int process_id() { return getpid(); }

bool has_arm_dot_product() {
#ifdef HWCAP_ASIMDDP
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

HostMemory::HostMemory(int64_t bytes, std::string_view purpose) {
  if (bytes == 0) return;
  // The kernel would promise more than it has, and kill the process later.
  const int64_t available = available_memory();
  void* address = bytes <= available
                      ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                      : MAP_FAILED;
  if (address == MAP_FAILED)
    fail(ErrorKind::kOutOfMemory, "not enough memory for {}: {} MiB are needed and {} MiB are free", purpose,
         ceil_div(bytes, 1 << 20), available >> 20);
  madvise(address, bytes, MADV_HUGEPAGE);
  data_ = {static_cast<std::byte*>(address), Unmap{bytes}};
}

void HostMemory::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {  // a FIFO must not hang
  if (descriptor_ < 0) fail_on(path_, "open");
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail(ErrorKind::kBadFile, "{} is not a regular file", path_.string());
  }
  size_ = status.st_size;
  modified_ = status.st_mtim;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(int64_t offset, std::span<std::byte> bytes, int64_t parts, int64_t stride) const {
  const int64_t length = std::ssize(bytes) / parts;
  int64_t done = 0;
  while (done < std::ssize(bytes)) {
    const int64_t within = done % length;
    const ssize_t count =
        pread(descriptor_, &bytes[done], length - within, offset + done / length * stride + within);
    if (count < 0 && errno != EINTR) fail_on(path_, "read");
    if (count == 0) break;
    done += std::max<ssize_t>(count, 0);
  }
  // A write sets the time before it changes any byte, so this finds all that the read could have seen.
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_on(path_, "read");
  if (status.st_size != size_ || status.st_mtim.tv_sec != modified_.tv_sec ||
      status.st_mtim.tv_nsec != modified_.tv_nsec)
    fail(ErrorKind::kBadFile, "{} has changed since it was opened", path_.string());
  if (done < std::ssize(bytes)) fail(ErrorKind::kBadFile, "{} is cut short", path_.string());
}

std::string InputFile::text(int64_t offset, int64_t length) const {
  std::string text(std::max<int64_t>(std::min(length, size_ - offset), 0), '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

AtomicFile::AtomicFile(std::filesystem::path path) : path_(std::move(path)) {
  static std::atomic<int> serial = 0;
  partial_ = formatted("{}.{}-{}.partial", path_.string(), getpid(), serial++);
  struct stat old{};
  const bool replaces = stat(path_.c_str(), &old) == 0;
  descriptor_ = open(partial_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, replaces ? 0600 : 0666);
  if (descriptor_ < 0) fail_on(path_, "create");
  if (replaces) copy_permissions(path_, old, descriptor_);
}

AtomicFile::AtomicFile(std::filesystem::path path, std::filesystem::path partial)
    : path_(std::move(path)), partial_(std::move(partial)), resumable_(true) {
  descriptor_ = open(partial_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_on(path_, "create");
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (!resumable_) unlink(partial_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_on(path_, "write");
    bytes = bytes.subspan(std::max<ssize_t>(written, 0));
  }
}

void AtomicFile::rewrite_start(std::string_view text) {
  if (pwrite(descriptor_, text.data(), text.size(), 0) != std::ssize(text)) fail_on(path_, "write");
}

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0 || rename(partial_.c_str(), path_.c_str()) != 0) fail_on(path_, "write");
}

FileLock::FileLock(const std::filesystem::path& path)
    : descriptor_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664)) {
  if (descriptor_ < 0) fail_on(path, "create");
}

FileLock::~FileLock() { close(descriptor_); }

bool FileLock::try_lock() const { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

// Its three streams are nameless files, which cannot fill up as pipes do.
bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

}  // namespace plancha
