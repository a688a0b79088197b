#include "backends/gpu/glsl/cache_file.h"

#include "backends/gpu/glsl/shader.h"
#include "base/error.h"
#include "base/log.h"
#include "base/os.h"

namespace plancha::glsl {
namespace {

std::filesystem::path path_of(const Limits& device, std::string_view kind) {
  return user_cache_folder() / "plancha" / formatted("{}.{}", device.identity, kind);
}

// The first line of a file: it changes with the content, and with any kernel.
std::string seal(std::string_view content) {
  static const size_t kernels = [] {
    size_t hash = 0;
    for (const auto& [name, code] : embedded_shaders())
      hash = hash * 31 +
             std::hash<std::string_view>()({reinterpret_cast<const char*>(code.data()), code.size_bytes()});
    return hash;
  }();
  return formatted("{:016x}\n", kernels ^ std::hash<std::string_view>()(content));
}

}  // namespace

std::string read_cache_file(const Limits& device, std::string_view kind) {
  try {
    const std::string text = InputFile(path_of(device, kind)).text();
    const std::string content = text.substr(text.find('\n') + 1);
    if (text.starts_with(seal(content))) return content;
    log_debug("ignoring {}: it is damaged or from another version", path_of(device, kind).string());
  } catch (const Error& error) {
    log_debug("{}", error.what());
  }
  return "";
}

void write_cache_file(const Limits& device, std::string_view kind, std::string_view content) {
  try {
    std::filesystem::create_directories(path_of(device, kind).parent_path());
    AtomicFile file(path_of(device, kind));
    file.write(seal(content));
    file.write(content);
    file.commit();
  } catch (const std::runtime_error& error) {
    log_debug("{}", error.what());
  }
}

}  // namespace plancha::glsl
