#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Every call into the operating system goes through this folder, so that a port is a few files.
namespace plancha {

/// Empty if the variable is unset or blank.
std::optional<std::string> environment(const char* name);

/// As Python's expanduser and expandvars: a leading ~ or ~USER, then each $NAME or ${NAME} that is set.
std::filesystem::path expand_path(std::string path);

/// $XDG_CACHE_HOME, or ~/.cache.
std::filesystem::path user_cache_folder();

/// Cores that this process may use, within its affinity mask and its cgroup's quota.
int usable_cores();

/// Bytes that this process can still take, within its cgroup's and its address space's limits.
int64_t available_memory();

/// A function of a shared library, which then stays loaded. Null if either is missing.
void* library_function(const char* library, const char* name);

struct ProgramResult {
  bool succeeded;
  std::string output, errors;
};

/// Runs a program on PATH to its end, with no shell. Throws kNotFound if there is none.
ProgramResult run_program(std::vector<std::string> command, std::string_view input);

/// Such as "AMD EPYC"; "CPU" if the system does not say.
std::string processor_name();

std::tm local_time();

/// It changes in the child of a fork.
int process_id();

/// Whether the processor has the dot products of bytes that are optional on 64-bit Arm.
bool has_arm_dot_product();

/// Zeroed, page-aligned memory, in huge pages where the system has them. It is resident once touched.
class HostMemory {
 public:
  HostMemory() = default;
  /// Throws kOutOfMemory, naming `purpose`, if that much is not available.
  HostMemory(int64_t bytes, std::string_view purpose);

  std::byte* data() const { return data_.get(); }
  int64_t size() const { return data_ ? data_.get_deleter().bytes : 0; }

 private:
  struct Unmap {
    int64_t bytes;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Unmap> data_;
};

/// A regular file, open for reading from several threads. It is read and not mapped, since a mapping shows
/// another program's writes and ends the process if the file is cut.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }
  /// Fills `bytes` from `offset` on, or in `parts` equal parts that lie `stride` apart. Throws if the file
  /// has been written to since it was opened. Its being renamed, replaced or deleted does not matter.
  void read(int64_t offset, std::span<std::byte> bytes, int64_t parts = 1, int64_t stride = 0) const;
  /// At most `length` bytes.
  std::string text(int64_t offset = 0, int64_t length = INT64_MAX) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  int64_t size_ = 0;
  std::timespec modified_{};
};

/// A file that appears at its path whole, on commit, or not at all. It keeps the permissions of one that it
/// replaces.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  /// Adds to what `partial` holds, and leaves it there if uncommitted, so that a download can resume.
  AtomicFile(std::filesystem::path path, std::filesystem::path partial);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  /// Replaces the first bytes written, such as a header whose count is known only at the end.
  void rewrite_start(std::string_view text);
  void commit();

 private:
  std::filesystem::path path_, partial_;
  int descriptor_;
  bool resumable_ = false;
};

/// A lock between processes and threads, the kind that Python's filelock takes. Freed on destruction.
class FileLock {
 public:
  explicit FileLock(const std::filesystem::path& path);
  ~FileLock();
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

  /// False while another holds it. True at once on a file system that has no locks.
  bool try_lock() const;

 private:
  int descriptor_;
};

bool is_terminal(std::FILE* stream);

}  // namespace plancha
