#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

// The models in the cache that huggingface_hub shares, judged by their files' names alone.
namespace plancha {

struct CacheEntry {
  std::string name;            // ID[@REVISION][:QUANT], as short as it can be
  std::filesystem::path path;  // its snapshot, or a GGUF file there
  int64_t bytes = 0;
  int64_t modified = 0;  // when its last file arrived, in seconds since 1970

  bool is_gguf() const { return path.extension() == ".gguf"; }
  /// A name that no folder in the working directory takes for itself.
  std::string address() const { return "hf://" + name; }
  bool operator==(const CacheEntry&) const = default;
};

/// Where the cache keeps a repository.
std::filesystem::path repository_folder(std::string id);

/// Newest first.
std::vector<CacheEntry> cache_entries();
/// The one that any of a model's names means. Empty if it is not cached, or the name is not the Hub's.
std::optional<CacheEntry> find_cache_entry(std::string_view model);
/// For the end of an error: the cached model whose name is close to this one, if there is one.
std::string cached_suggestion(std::string_view model);

}  // namespace plancha
