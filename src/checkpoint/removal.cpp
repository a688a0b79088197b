// A snapshot's file is a link to a blob, which other snapshots may link to as well. huggingface_hub may make
// that blob a link in turn, into a store that all repositories share. No other link is followed.
#include "checkpoint/removal.h"

#include <algorithm>
#include <list>

#include "base/error.h"
#include "base/os.h"
#include "checkpoint/cache.h"
#include "checkpoint/gguf.h"
#include "checkpoint/hub_name.h"
#include "checkpoint/hub_settings.h"
#include "checkpoint/repository.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;

using Paths = std::set<fs::path>;

// Files and links, even those that lead nowhere.
Paths files_under(const fs::path& folder) {
  Paths files;
  if (!fs::is_directory(folder)) return files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder))
    if (!fs::is_directory(entry.symlink_status())) files.insert(entry.path());
  return files;
}

// Where the links among the paths lead, of those that lead into the folder.
Paths link_targets(const Paths& paths, const fs::path& folder) {
  Paths targets;
  const std::string inside = (fs::weakly_canonical(folder) / "").string();
  for (const fs::path& path : paths) {
    if (!fs::is_symlink(path)) continue;
    const fs::path named = path.parent_path() / fs::read_symlink(path);
    const std::string target = (fs::weakly_canonical(named.parent_path()) / named.filename()).string();
    if (target.starts_with(inside)) targets.insert(folder / target.substr(inside.size()));
  }
  return targets;
}

// The targets in the folder that only `going` links to, of `all`.
Paths orphans(const Paths& going, Paths all, const fs::path& folder) {
  std::erase_if(all, [&](const fs::path& path) { return going.contains(path); });
  Paths targets = link_targets(going, folder);
  for (const fs::path& kept : link_targets(all, folder)) targets.erase(kept);
  return targets;
}

Paths shared_orphans(const Paths& going) {
  const fs::path store = hub_cache_folder() / "blobs";
  if (!fs::exists(store / ".huggingface-shared-blobs")) return {};
  Paths all;
  for (const fs::path& repository : children_of(hub_cache_folder()))
    all.merge(files_under(repository / "blobs"));
  return orphans(going, all, store);
}

// Which names within a snapshot are the model's. With no GGUF file in the repository, all are.
std::function<bool(const std::string&)> model_files(const HubName& name, const FileNames& files) {
  const std::vector<std::string> models = gguf_models(files);
  if (name.quant.empty() && (models.empty() || has_safetensors(files)))
    return [=](const std::string& file) { return models.empty() || !file.ends_with(".gguf"); };
  const std::vector<std::string> matches = name.quant.empty() ? models : matching_ggufs(models, name.quant);
  if (matches.size() > 1) {
    std::vector<std::string> labels;
    for (const std::string& file : matches) labels.push_back(name.id + ":" + gguf_label(models, file));
    fail(ErrorKind::kInvalidArgument, "name the one to delete: {}", join(labels, ", "));
  }
  return [=](const std::string& file) { return std::ranges::contains(matches, gguf_parts(file)[0]); };
}

// The files of a repository that go with the model: all of them, if no other is left in a snapshot.
Paths files_to_remove(const HubName& name, const fs::path& root) {
  std::vector<fs::path> snapshots = children_of(root / "snapshots");
  if (name.revision) {
    const fs::path named = Repository(name.id, *name.revision, {}).snapshot();
    std::erase_if(snapshots, [&](const fs::path& snapshot) { return snapshot != named; });
  }
  FileNames files;
  for (const fs::path& snapshot : snapshots) files.merge(list_files(snapshot, kSnapshotDepth));
  const auto belongs = model_files(name, files);
  Paths going;
  for (const fs::path& snapshot : snapshots)
    for (const fs::path& path : files_under(snapshot))
      if (belongs(path.lexically_relative(snapshot).generic_string())) going.insert(path);
  if (going.empty() && (name.revision || !name.quant.empty())) return {};
  const Paths all = files_under(root / "snapshots");
  if (going == all) return files_under(root);
  going.merge(orphans(going, all, root / "blobs"));
  return going;
}

void remove_empty_folders(const fs::path& folder) {
  if (!fs::is_directory(fs::symlink_status(folder))) return;
  for (const fs::path& child : children_of(folder)) remove_empty_folders(child);
  if (fs::is_empty(folder)) fs::remove(folder);
}

void remove_files(const Paths& going, const Paths& shared, const fs::path& root, const std::string& model) {
  // Downloads hold these, and so does whoever links to a shared blob.
  std::list<FileLock> locks;
  Paths lock_files = files_under(root.parent_path() / ".locks" / root.filename());
  for (const fs::path& blob : shared) lock_files.insert(blob.string() + ".lock");
  for (const fs::path& path : lock_files)
    if (!locks.emplace_back(path).try_lock())
      fail(ErrorKind::kBusy, "another program is downloading files of {}: try again when it has finished",
           model);
  const Paths unshared = shared_orphans(going);
  // In reverse, links go before their blobs, so that an interruption leaves none dangling.
  for (auto path = going.rbegin(); path != going.rend(); ++path) fs::remove(*path);
  for (const fs::path& blob : shared) {
    if (!unshared.contains(blob)) continue;
    fs::remove(blob);
    fs::remove(blob.string() + ".refs");
  }
  remove_empty_folders(root / "snapshots");
  for (const fs::path& reference : files_under(root / "refs"))
    if (!fs::exists(root / "snapshots" / first_word(reference))) fs::remove(reference);
  remove_empty_folders(root);
}

}  // namespace

Removal remove_from_cache(const std::string& model, bool dry_run) {
  const HubName name = parse_hub_name(model);
  const fs::path root = repository_folder(name.id);
  try {
    const Paths going = files_to_remove(name, root), shared = shared_orphans(going);
    if (going.empty())
      fail(ErrorKind::kNotFound, "{} is not in the cache at {}{}", model, root.parent_path().string(),
           cached_suggestion(model));
    Removal removal{.folder = root.string()};
    for (const Paths* paths : {&going, &shared})
      for (const fs::path& path : *paths)
        if (fs::is_regular_file(fs::symlink_status(path))) removal.bytes += int64_t(fs::file_size(path));
    for (const fs::path& path : files_under(root / "snapshots"))
      if (going.contains(path))
        removal.files.push_back(path.lexically_relative(root / "snapshots").generic_string());
    if (!dry_run) remove_files(going, shared, root, model);
    return removal;
  } catch (const fs::filesystem_error& error) {
    fail(ErrorKind::kIo, "cannot delete {}: {}", error.path1().string(), error.code().message());
  }
}

}  // namespace plancha
