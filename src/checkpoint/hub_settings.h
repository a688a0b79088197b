#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

// The environment's word on the Hub, read as huggingface_hub reads it.
namespace plancha {

/// With no slash at its end.
std::string hub_endpoint();
std::filesystem::path hub_cache_folder();
/// Empty if there is none to send.
std::string hub_token();
/// The variable that forbids requests, if one does.
std::optional<std::string_view> offline_variable();

/// Empty if the file is not there.
std::string first_word(const std::filesystem::path& path);

}  // namespace plancha
