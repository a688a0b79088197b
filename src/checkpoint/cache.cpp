#include "checkpoint/cache.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "base/nearest.h"
#include "checkpoint/gguf.h"
#include "checkpoint/hub_name.h"
#include "checkpoint/hub_settings.h"
#include "checkpoint/repository.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRepositoryPrefix = "models--";

// Empty if a file is missing, as a part is while it downloads.
std::optional<CacheEntry> measure(std::string name, const fs::path& path,
                                  const std::vector<fs::path>& files) {
  CacheEntry entry{std::move(name), path};
  for (const fs::path& file : files) {
    std::error_code gone;
    entry.bytes += int64_t(fs::file_size(file, gone));
    const auto time = std::chrono::file_clock::to_sys(fs::last_write_time(file, gone));
    if (gone) return std::nullopt;
    entry.modified = std::max<int64_t>(
        entry.modified, std::chrono::floor<std::chrono::seconds>(time).time_since_epoch().count());
  }
  return entry;
}

// The safetensors model, if the quantisation is empty, or a GGUF one.
std::optional<CacheEntry> entry_in(const Repository& repository, const std::string& revision,
                                   const std::string& quant) {
  const FileNames& files = repository.files();
  const std::string name = repository.id() + (revision == "main" ? "" : "@" + revision);
  std::vector<fs::path> paths;
  if (quant.empty() && has_safetensors(files)) {
    for (const std::string& file : files)
      if (!file.ends_with(".gguf")) paths.push_back(repository.snapshot() / file);
    return measure(name, repository.snapshot(), paths);
  }
  const std::vector<std::string> models = gguf_models(files), matches = matching_ggufs(models, quant);
  if (matches.size() != 1) return std::nullopt;
  for (const std::string& part : gguf_parts(matches[0])) paths.push_back(repository.snapshot() / part);
  return measure(name + ":" + gguf_label(models, matches[0]), paths[0], paths);
}

// main, the other branches and tags, then each commit.
std::vector<std::string> cached_revisions(const fs::path& root) {
  std::vector<std::string> revisions = {"main"};
  for (const std::string& reference : list_files(root / "refs", kSnapshotDepth))
    if (reference != "main") revisions.push_back(reference);
  for (const fs::path& snapshot : children_of(root / "snapshots"))
    revisions.push_back(snapshot.filename().string());
  return revisions;
}

// Revisions that differ only in small files are one model, which its largest file stands for.
fs::path weights_of(const CacheEntry& entry, const FileNames& files) {
  std::error_code gone;
  const auto size = [&](const std::string& file) {
    return file.ends_with(".gguf") ? 0 : fs::file_size(entry.path / file, gone);
  };
  return fs::canonical(entry.is_gguf() ? entry.path : entry.path / std::ranges::max(files, {}, size), gone);
}

}  // namespace

fs::path repository_folder(std::string id) {
  if (const size_t slash = id.find('/'); slash != id.npos) id.replace(slash, 1, "--");
  return hub_cache_folder() / (std::string(kRepositoryPrefix) + id);
}

std::vector<CacheEntry> cache_entries() {
  std::vector<CacheEntry> entries;
  for (const fs::path& root : children_of(hub_cache_folder())) {
    std::string id = root.filename().string();
    if (!id.starts_with(kRepositoryPrefix)) continue;
    id.erase(0, kRepositoryPrefix.size());
    if (const size_t dashes = id.find("--"); dashes != id.npos) id.replace(dashes, 2, "/");
    std::set<fs::path> seen;
    for (const std::string& revision : cached_revisions(root)) {
      const Repository repository(id, revision, {});
      std::vector<std::string> quants = gguf_models(repository.files());
      if (has_safetensors(repository.files())) quants.emplace_back();
      for (const std::string& quant : quants)
        if (auto entry = entry_in(repository, revision, quant);
            entry && seen.insert(weights_of(*entry, repository.files())).second)
          entries.push_back(std::move(*entry));
    }
  }
  std::ranges::sort(entries, {}, [](const CacheEntry& it) { return std::pair(-it.modified, it.name); });
  return entries;
}

std::optional<CacheEntry> find_cache_entry(std::string_view model) {
  try {
    const HubName name = parse_hub_name(model);
    const std::string revision = name.revision.value_or("main");
    return entry_in(Repository(name.id, revision, {}), revision, name.quant);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string cached_suggestion(std::string_view model) {
  std::vector<std::string> names;
  for (const CacheEntry& entry : cache_entries())
    if (entry.name != model) names.push_back(entry.name);
  const auto close = nearest(model, names);
  return close ? formatted(". Did you mean the cached {}?", *close) : "";
}

}  // namespace plancha
