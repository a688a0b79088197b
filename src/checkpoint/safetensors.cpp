#include "checkpoint/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/os.h"
#include "checkpoint/config.h"

// The file is the header's length in 8 bytes, a JSON header, then the data.
namespace plancha {
namespace {

// Empty for a buffer that no model here reads, such as position_ids or a causal mask.
std::optional<Format> stored_format(const Config& entry, std::string_view name, bool integers) {
  const auto dtype = entry.get<std::string>("dtype");
  if (integers && dtype == "F8_E8M0") return Format::kU8;  // a power of two, which other files hold so
  for (const FormatInfo& format : formats())
    if (format.to_floats && dtype == format.name && (integers || !is_integer(format.format)))
      return format.format;
  const bool integral = dtype == "BOOL" || dtype.starts_with('I') || dtype.starts_with('U');
  if (integral && !name.ends_with("weight")) return std::nullopt;
  entry.refuse("", formatted("is stored as {}, which is not supported", dtype), ErrorKind::kUnsupported);
}

}  // namespace

Tensors read_safetensors(const std::filesystem::path& path, bool integers) {
  const auto file = open_model_file(path);
  const std::string name = path.string();
  int64_t length = 0;
  constexpr int64_t kStart = sizeof length;
  if (file->size() > kStart) file->read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length <= 0 || length > kMaxHeaderBytes)
    fail(ErrorKind::kBadFile, "{} is not a safetensors file", name);
  if (length > file->size() - kStart) fail(ErrorKind::kBadFile, "{} is cut short in its header", name);

  const Config header = Config::parse(file->text(kStart, length), name);
  std::vector<StoredTensor> stored;
  std::map<std::string, int64_t> stated_bytes;
  for (const std::string& key : header.keys()) {
    if (key == "__metadata__") continue;
    const Config entry = header.get(key);
    const std::optional<Format> format = stored_format(entry, key, integers);
    const auto shape = entry.get<std::vector<int64_t>>("shape");
    const auto range = entry.get<std::vector<int64_t>>("data_offsets");
    if (range.size() != 2 || range[0] < 0 || range[1] < range[0])
      entry.refuse("data_offsets", "is not a range");
    if (!format || (range[0] == range[1] && std::ranges::count(shape, 0) > 0)) continue;
    stored.push_back({{key, *format, shape}, range[0]});
    stated_bytes[key] = range[1] - range[0];
  }
  Tensors tensors = locate_tensors(file, kStart + length, file->size(), std::move(stored));
  for (const auto& [key, tensor] : tensors)
    if (tensor.bytes() != stated_bytes[key]) header.refuse(key, "has a shape that contradicts its size");
  return tensors;
}

void write_safetensors(const std::filesystem::path& path, const Tensors& tensors,
                       const FileProgress& progress) {
  std::vector<Tensor> ordered;
  for (const auto& [name, tensor] : tensors)
    ordered.push_back({name, tensor.format, tensor.shape, tensor.source});
  // The format allows no gaps, so only this order keeps every tensor aligned.
  std::stable_partition(ordered.begin(), ordered.end(),
                        [](const Tensor& tensor) { return tensor.format == Format::kF32; });

  nlohmann::json header;
  header["__metadata__"]["format"] = "pt";  // transformers 4 asks for it
  int64_t offset = 0;
  for (const Tensor& tensor : ordered) {
    header[tensor.name] = {{"dtype", info(tensor.format).name},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = Config(std::move(header), path.string()).dump();
  const uint64_t length = round_up(text.size(), 8);
  text.resize(length, ' ');

  AtomicFile file(path);
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(text);
  write_tensors(file, path.filename().string(), ordered, 1, progress);
  file.commit();
}

}  // namespace plancha
