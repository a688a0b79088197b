#include "checkpoint/outline.h"

#include <fstream>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/os.h"
#include "checkpoint/gguf.h"
#include "checkpoint/safetensors.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFirstHeaderBytes = 1 << 15;

bool has_safetensors_header(const fs::path& start) {
  const InputFile file(start);
  int64_t length = 0;
  if (file.size() >= int64_t(sizeof length)) file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  return length > kMaxHeaderBytes || length <= file.size() - int64_t(sizeof length);  // reading it says which
}

// Zeros in these would change the plan, or be refused: a quantised layer's shape and groups, and RoPE's
// factors.
bool shapes_the_plan(const Tensor& tensor) {
  return (is_integer(tensor.format) && tensor.shape.size() == 1) || tensor.name.starts_with("rope_");
}

}  // namespace

OutlineFolder::OutlineFolder() {
  std::error_code error;
  const fs::path parent = fs::temp_directory_path(error);
  path_ = (error ? "/tmp" : parent) /
          formatted("plancha-{:x}{:x}", std::random_device()(), std::random_device()());
}

OutlineFolder::~OutlineFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void write_hollow_file(Repository& repository, const std::string& name, const fs::path& outline,
                       const Repository::Preview& preview) {
  const fs::path path = outline / name;
  const int64_t size = repository.size_of(name);
  const bool is_gguf = path.extension() == ".gguf";
  if (fs::create_directory(outline)) fs::permissions(outline, fs::perms::owner_all);
  fs::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  const auto copy = [&](int64_t from, int64_t to) {
    if (!(file.seekp(from) << repository.read(name, from, to) << std::flush))
      fail(ErrorKind::kIo, "cannot write {}", path.string());
  };
  const int64_t most = std::min(size, 2 * kMaxHeaderBytes);
  for (int64_t done = 0, next = kFirstHeaderBytes; done < most; done = std::exchange(next, 2 * next)) {
    copy(done, std::min(next, most));
    if (preview && !preview(path, size)) continue;
    if (is_gguf ? read_gguf_start(path, size).has_value() : has_safetensors_header(path)) break;
  }
  fs::resize_file(path, size);
  const Tensors tensors =
      is_gguf ? read_gguf_start(path, size).value_or(GgufFile()).tensors : read_safetensors(path, true);
  for (const auto& [key, tensor] : tensors)
    if (shapes_the_plan(tensor)) copy(offset_in_file(tensor), offset_in_file(tensor) + tensor.bytes());
}

void complete_outline(const Repository& repository, const fs::path& outline) {
  for (const std::string& name : list_files(repository.snapshot(), kSnapshotDepth)) {
    if (fs::exists(outline / name)) continue;
    fs::create_directories((outline / name).parent_path());
    fs::create_symlink(fs::absolute(repository.snapshot() / name), outline / name);
  }
}

}  // namespace plancha
