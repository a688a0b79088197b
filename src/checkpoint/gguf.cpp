#include "checkpoint/gguf.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/os.h"

namespace plancha {
namespace {

using Json = nlohmann::json;

// clang-format off
enum class Type : uint32_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };
// clang-format on

constexpr int64_t kDefaultAlignment = 32;
constexpr uint64_t kMaxValues = 1 << 22;  // keys, tensors and array items in all; vocabularies take a fifth
constexpr int kMaxArrayDepth = 4;

std::string unsupported_type_name(uint32_t type) {
  static const std::map<uint32_t, const char*> kNames = {{9, "Q8_1"}, {15, "Q8_K"}, {24, "I8"}, {25, "I16"},
                                                         {26, "I32"}, {27, "I64"},  {28, "F64"}};
  return kNames.contains(type) ? kNames.at(type) : formatted("number {}", type);
}

struct HeaderCutShort : Error {
  using Error::Error;
};

class HeaderReader {
 public:
  explicit HeaderReader(const InputFile& input) : input_(input), file_(input.path().string()) {}
  int64_t position() const { return int64_t(position_); }

  template <class T>
  T number() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  /// Valid until the next read.
  std::string_view string() { return take(number<uint64_t>()); }

  uint64_t count() {
    const auto values = number<uint64_t>();
    if (values > values_left_)
      fail(ErrorKind::kBadFile, "{}: its header has over {} values", file_, kMaxValues);
    values_left_ -= values;
    return values;
  }

  Json value(Type type, int depth = 0) {
    // clang-format off
    switch (type) {
      case Type::kU8: return number<uint8_t>();
      case Type::kI8: return number<int8_t>();
      case Type::kU16: return number<uint16_t>();
      case Type::kI16: return number<int16_t>();
      case Type::kU32: return number<uint32_t>();
      case Type::kI32: return number<int32_t>();
      case Type::kU64: return number<uint64_t>();
      case Type::kI64: return number<int64_t>();
      case Type::kF32: return number<float>();
      case Type::kF64: return number<double>();
      case Type::kBool: return number<uint8_t>() != 0;
      case Type::kString: return string();
      case Type::kArray: return array(depth + 1);
    }
    // clang-format on
    fail(ErrorKind::kBadFile, "{}: its header has a value of unknown type {}", file_, uint32_t(type));
  }

  StoredTensor tensor() {
    Tensor tensor{std::string(string())};
    const auto rank = number<uint32_t>();
    if (rank > kMaxRank)
      fail(ErrorKind::kBadFile, "{}: tensor {} has {} dimensions", file_, tensor.name, rank);
    tensor.shape.resize(rank);
    for (uint32_t i = rank; i-- > 0;) tensor.shape[i] = number<int64_t>();
    const auto type = number<uint32_t>();
    for (const FormatInfo& format : formats()) {
      tensor.format = format.format;
      if (format.gguf_type == int64_t(type)) return {std::move(tensor), number<int64_t>()};
    }
    fail(ErrorKind::kUnsupported, "{}: tensor {} has type {}, which is not supported", file_, tensor.name,
         unsupported_type_name(type));
  }

 private:
  std::string_view take(uint64_t length) {
    if (length > input_.size() - position_)
      throw HeaderCutShort(ErrorKind::kBadFile, file_ + " is cut short in its header");
    if (position_ + length > kMaxHeaderBytes)
      fail(ErrorKind::kBadFile, "{}: its header is over {} MiB", file_, kMaxHeaderBytes >> 20);
    if (length > unread_.size())
      unread_ = window_ = input_.text(position(), std::max<int64_t>(int64_t(length), 1 << 16));
    position_ += length;
    return std::exchange(unread_, unread_.substr(length)).substr(0, length);
  }

  Json array(int depth) {
    if (depth > kMaxArrayDepth)
      fail(ErrorKind::kBadFile, "{}: arrays nest over {} deep", file_, kMaxArrayDepth);
    const auto type = number<Type>();
    if (type == Type::kU8 || type == Type::kI8) {
      const std::string_view bytes = string();
      return Json::binary({bytes.begin(), bytes.end()});
    }
    Json items = Json::array();
    for (uint64_t left = count(); left > 0; --left) items.push_back(value(type, depth));
    return items;
  }

  const InputFile& input_;
  std::string file_, window_;
  std::string_view unread_;  // of the window
  size_t position_ = 0;
  uint64_t values_left_ = kMaxValues;
};

struct HeaderWriter {
  std::string bytes;

  template <class T>
  void number(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void string(std::string_view text) {
    number<uint64_t>(text.size());
    bytes += text;
  }

  static Type type_of(const Json& value, Type whole_number) {
    if (value.is_array() || value.is_binary()) return Type::kArray;
    if (value.is_number()) return value.is_number_float() ? Type::kF32 : whole_number;
    return value.is_boolean() ? Type::kBool : Type::kString;
  }

  void value(const Json& value) {
    if (value.is_binary()) {
      number(Type::kU8);
      string(std::string(value.get_binary().begin(), value.get_binary().end()));
    } else if (value.is_array()) {
      number(value.empty() ? Type::kString : type_of(value[0], Type::kI32));
      number<uint64_t>(value.size());
      for (const Json& item : value) this->value(item);
    } else if (value.is_number()) {
      value.is_number_float() ? number(value.get<float>()) : number(value.get<int32_t>());
    } else {
      value.is_boolean() ? number(value.get<bool>()) : string(value.get_ref<const std::string&>());
    }
  }
};

// `size` is the whole file's.
GgufFile read_part(const std::shared_ptr<const InputFile>& file, int64_t size) {
  const std::string path = file->path().string();
  if (file->text(0, 4) != "GGUF") fail(ErrorKind::kBadFile, "{} is not a GGUF file", path);
  HeaderReader header(*file);
  header.number<uint32_t>();
  if (const auto version = header.number<uint32_t>(); version != 2 && version != 3)
    fail(ErrorKind::kUnsupported, "{} is not little-endian GGUF 2 or 3: its version reads {}", path, version);
  const uint64_t tensor_count = header.count(), key_count = header.count();

  Json values = Json::object();
  for (uint64_t i = 0; i < key_count; ++i) {
    const std::string key(header.string());
    if (values.contains(key)) fail(ErrorKind::kBadFile, "{}: key {} appears twice", path, key);
    values[key] = header.value(header.number<Type>());
  }
  const Config metadata(std::move(values), path);
  const int alignment = metadata.get<int>("general.alignment", kDefaultAlignment);
  if (alignment < 0 || !std::has_single_bit(unsigned(alignment)))
    metadata.refuse("general.alignment", "must be a power of two");

  std::vector<StoredTensor> stored;
  for (uint64_t i = 0; i < tensor_count; ++i) {
    stored.push_back(header.tensor());
    if (stored.back().offset % alignment != 0)
      fail(ErrorKind::kBadFile, "{}: tensor {} is not aligned", path, stored.back().tensor.name);
  }
  return {metadata, locate_tensors(file, round_up(header.position(), alignment), size, std::move(stored))};
}

}  // namespace

std::vector<std::string> gguf_parts(const std::string& path) {
  constexpr size_t kEnding = sizeof "-00001-of-00003.gguf" - 1;
  if (path.size() < kEnding) return {path};
  int count = 0;
  std::from_chars(&path[path.size() - 10], &path[path.size() - 5], count);
  std::vector<std::string> parts;
  for (int part = 1; part <= count; ++part)
    parts.push_back(formatted("{}-{:05}-of-{:05}.gguf", path.substr(0, path.size() - kEnding), part, count));
  return std::ranges::count(parts, path) > 0 ? parts : std::vector{path};
}

GgufFile read_gguf(const std::filesystem::path& path) {
  const std::vector<std::string> parts = gguf_parts(path.string());
  GgufFile whole;
  for (int i = 0; i < std::ssize(parts); ++i) {
    const auto file = open_model_file(parts[i]);
    GgufFile part = read_part(file, file->size());
    // A merged split has a count of 0.
    const int count = std::max(part.metadata.get<int>("split.count", 1), 1);
    const int number = part.metadata.get<int>("split.no", 0);
    if (count != std::ssize(parts) || number != i)
      fail(ErrorKind::kBadFile, "{} is part {} of {} of a split model, but is not named so", parts[i],
           int64_t(number) + 1, count);
    if (i == 0) whole.metadata = part.metadata;
    whole.tensors.merge(part.tensors);
    if (!part.tensors.empty())
      fail(ErrorKind::kBadFile, "{}: tensor {} is in an earlier part too", parts[i],
           part.tensors.begin()->first);
  }
  if (const int64_t found = std::ssize(whole.tensors);
      whole.metadata.get<int64_t>("split.tensors.count", found) != found)
    whole.metadata.refuse("split.tensors.count", formatted("contradicts the {} tensors found", found));
  return whole;
}

std::optional<GgufFile> read_gguf_start(const std::filesystem::path& path, int64_t size) {
  try {
    return read_part(open_model_file(path), size);
  } catch (const HeaderCutShort&) {
    return std::nullopt;
  }
}

std::string gguf_header(const GgufFile& content) {
  HeaderWriter header{"GGUF"};
  header.number<uint32_t>(3);
  header.number<uint64_t>(content.tensors.size());
  header.number<uint64_t>(content.metadata.json().size());
  for (const auto& [key, value] : content.metadata.json().items()) {
    header.string(key);
    header.number(HeaderWriter::type_of(value, Type::kU32));
    header.value(value);
  }
  int64_t offset = 0;
  for (const auto& [name, tensor] : content.tensors) {
    header.string(name);
    header.number(uint32_t(tensor.shape.size()));
    for (size_t i = tensor.shape.size(); i-- > 0;) header.number(tensor.shape[i]);
    header.number(info(tensor.format).gguf_type);
    header.number(offset);
    offset += round_up(tensor.bytes(), kDefaultAlignment);
  }
  header.bytes.resize(round_up(header.bytes.size(), kDefaultAlignment));

  return header.bytes;
}

void write_gguf(const std::filesystem::path& path, const GgufFile& content, const FileProgress& progress) {
  std::vector<Tensor> tensors;
  for (const auto& [name, tensor] : content.tensors) tensors.push_back(tensor);
  AtomicFile file(path);
  file.write(gguf_header(content));
  write_tensors(file, path.filename().string(), tensors, kDefaultAlignment, progress);
  file.commit();
}

}  // namespace plancha
