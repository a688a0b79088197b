#include "checkpoint/hub_settings.h"

#include <fstream>

#include "base/os.h"
#include "base/strings.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;

// A newer variable wins over the one that it replaced.
const char* either(const char* newer, const char* older) { return environment(newer) ? newer : older; }

bool is_true(const char* variable) {
  const std::string value = lower_case(environment(variable).value_or(""));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

fs::path path_in(const char* variable, const fs::path& otherwise) {
  return environment(variable).transform(expand_path).value_or(otherwise);
}

fs::path home() { return path_in("HF_HOME", user_cache_folder() / "huggingface"); }

// `file` has a section for each login.
std::string profile_token(const fs::path& file, const std::string& profile) {
  std::ifstream lines(file);
  bool within = false;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('[')) within = line.starts_with("[oauth-" + profile + "]");
    if (within && line.starts_with("hf_token")) return line.substr(line.find('=') + 1);
  }
  return "";
}

}  // namespace

std::string hub_endpoint() {
  const std::string url = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  return url.substr(0, url.find_last_not_of('/') + 1);
}

fs::path hub_cache_folder() {
  return path_in(either("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), home() / "hub");
}

std::string hub_token() {
  if (is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  const fs::path file = path_in("HF_TOKEN_PATH", home() / "token");
  const auto profile = environment("HF_PROFILE");
  std::string token =
      profile ? profile_token(file.parent_path() / "stored_tokens", *profile)
              : environment(either("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")).value_or(first_word(file));
  std::erase_if(token, [](unsigned char c) { return c <= ' '; });  // a pasted line break would end the header
  return token;
}

std::optional<std::string_view> offline_variable() {
  const char* variable = either("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE");
  return is_true(variable) ? std::optional<std::string_view>(variable) : std::nullopt;
}

std::string first_word(const fs::path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

}  // namespace plancha
