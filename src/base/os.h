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

// Every call into the operating system goes through here, so that a port is one file.
namespace plancha {

/// Empty if the variable is unset or blank.
std::optional<std::string> environment(const char* name);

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

/// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return bytes_; }
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()}; }
  /// Maps a large part in one call, where touching it would take a fault for every few pages.
  void populate(std::span<const std::byte> part) const;
  /// Takes a part's pages out of this process's resident memory. They are read again if touched.
  void evict(std::span<const std::byte> part) const;

 private:
  std::span<const std::byte> bytes_;
};

/// A file that appears at its path whole, on commit, or not at all.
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

/// Lets a port be bound again at once after a restart, but not by two servers together.
void allow_rebinding(int socket);
/// Lets as many connections wait on a listening socket as the system allows.
void widen_backlog(int socket);
bool wait_readable(int socket, int milliseconds);
/// First reads away what the peer still sends, for at most `patience` milliseconds: closing on unread bytes
/// resets the connection, and the peer may then lose the last answer.
void close_connection(int socket, int patience);

}  // namespace plancha
