#include "checkpoint/hub.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/nearest.h"
#include "base/strings.h"
#include "checkpoint/cache.h"
#include "checkpoint/gguf.h"
#include "checkpoint/hub_name.h"
#include "checkpoint/hub_settings.h"
#include "checkpoint/outline.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;

using namespace std::chrono_literals;

// The less of a model the cache has, the longer the Hub is waited for.
constexpr Patience kIfCached{1, 1500ms}, kIfPartlyCached{3, 5s};

// False until the header has arrived. Only what is unsupported is refused: what else is wrong may be due to
// the weights and parts that are still to come.
bool check_gguf(const fs::path& partial, int64_t size, const std::string& name, bool first_part,
                const std::string& advice_on_format, const OpenOptions& options) {
  std::optional<GgufFile> file;
  try {
    file = read_gguf_start(partial, size);
    if (file && first_part) options.check({.name = name, .config = file->metadata, .tensors = file->tensors});
    return file.has_value();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported) return true;
    std::string_view cause = error.what();
    if (cause.starts_with(partial.string() + ": ")) cause.remove_prefix(partial.string().size() + 2);
    fail(error.kind(), "{}: {}{}", name, cause, file ? "" : advice_on_format);
  }
}

std::string choose_gguf(const Repository& repository, const std::string& quant) {
  const std::string& id = repository.id();
  const std::vector<std::string> all = gguf_models(repository.files()), matches = matching_ggufs(all, quant);
  if (all.empty())
    fail(ErrorKind::kNotFound,
         "{} has no GGUF file for ':{}': leave that out, and --quantize makes a quantised model of the float "
         "one",
         id, quant);
  if (matches.size() == 1) return matches[0];
  std::vector<std::string> labels;
  for (const std::string& file : matches.empty() ? all : matches) labels.push_back(gguf_label(all, file));
  if (!matches.empty())
    fail(ErrorKind::kNotFound, "name one GGUF file as {}:FILE; there are {}", id, join(labels, ", "));
  const std::string closest = nearest(quant, labels).value_or(gguf_label(all, matching_ggufs(all, "")[0]));
  fail(ErrorKind::kNotFound, "{} has no {}: try {}:{}. It has {}", id, quant, id, closest,
       join(labels, ", "));
}

void fetch_weights(Repository& repository, const std::string& name, const OpenOptions& options,
                   const Repository::Preview& preview = {}) {
  if (options.outline.empty() || !repository.files().contains(name) ||
      fs::exists(repository.snapshot() / name))
    return repository.fetch(name, preview);
  write_hollow_file(repository, name, options.outline, preview);
}

fs::path fetch_gguf(Repository& repository, const std::string& quant, const OpenOptions& options) {
  const std::string file = choose_gguf(repository, quant);
  const std::vector<std::string> all = gguf_models(repository.files());
  const std::string usual = matching_ggufs(all, "")[0];
  const std::string advice =
      usual == file ? "" : formatted(". Try {}:{}", repository.id(), gguf_label(all, usual));
  for (const std::string& part : gguf_parts(file))
    fetch_weights(repository, part, options, [&](const fs::path& partial, int64_t size) {
      return !options.check ||
             check_gguf(partial, size, repository.id() + "/" + part, part == file, advice, options);
    });
  return repository.snapshot() / file;
}

bool wants_projector(const OpenOptions& options) { return options.weights && options.mmproj != "none"; }

// Empty if a GGUF file on the Hub has none.
fs::path fetch_projector(Repository& repository, const fs::path& model, const OpenOptions& options) {
  if (!wants_projector(options)) return {};
  if (std::error_code unreadable; fs::exists(options.mmproj, unreadable)) return options.mmproj;
  const std::string file = options.mmproj.empty()
                               ? projector_for(repository.files(), model.string(), true).value_or("")
                               : options.mmproj;
  if (file.empty()) return {};
  if (!repository.files().contains(file))
    fail(ErrorKind::kNotFound, "the mmproj {} is neither a file here nor one of {}", file, repository.id());
  fetch_weights(repository, file, options);
  return (fs::exists(options.outline) ? options.outline : repository.snapshot()) / file;
}

fs::path projector_beside(const fs::path& model, const OpenOptions& options) {
  if (!wants_projector(options) || !options.mmproj.empty())
    return wants_projector(options) ? options.mmproj : "";
  if (model.extension() != ".gguf") return {};
  const fs::path folder = fs::absolute(model).parent_path();
  const auto file = projector_for(list_files(folder, 0), model.string(), false);
  return file ? folder / *file : fs::path();
}

// What the names of a subfolder's files start with.
std::string folder_prefix(const OpenOptions& options) {
  return options.subfolder.empty() ? "" : (fs::path(options.subfolder) / "").generic_string();
}

FileNames files_under(const FileNames& all, std::string_view prefix) {
  FileNames files;
  for (const std::string& name : all)
    if (name.starts_with(prefix)) files.insert(name.substr(prefix.size()));
  return files;
}

fs::path model_folder(const fs::path& root, const OpenOptions& options) {
  return options.subfolder.empty() ? root : root / options.subfolder;
}

fs::path fetch_folder(Repository& repository, const OpenOptions& options) {
  const std::string prefix = folder_prefix(options);
  const FileNames files = files_under(repository.files(), prefix);
  const auto fetch = [&](std::string_view name) { repository.fetch(prefix + std::string(name)); };
  if (files.contains(kAdapterConfigFile)) {
    fetch(kAdapterConfigFile);
    if (options.weights) fetch(kAdapterWeightsFile);
    if (!files.contains(kWeightsFile) && !files.contains(kIndexFile)) {
      const Checkpoint folder{.name = repository.id(),
                              .folder = model_folder(repository.snapshot(), options)};
      if (files.contains("modules.json")) fetch("modules.json");
      for (const std::string& file : side_files(files, folder)) fetch(file);
      return folder.folder;
    }
  }
  const std::array candidates = {kWeightsFile, kIndexFile, kPickleFile, kPickleIndexFile};
  const auto readable = std::span(candidates).first(options.pickles ? 4 : 2);
  const auto weights =
      std::ranges::find_if(readable, [&](std::string_view file) { return files.contains(file); });
  if (options.weights && weights == readable.end()) refuse_weights(repository.id(), files);
  if (files.contains(kGrillyConfigFile)) fetch(kGrillyConfigFile);
  if (files.contains(kConfigFile) || !files.contains(kGrillyConfigFile)) fetch(kConfigFile);
  if (files.contains(kModelOptFile)) fetch(kModelOptFile);
  Checkpoint folder{.name = repository.id(), .folder = model_folder(repository.snapshot(), options)};
  if (options.weights) {
    folder.config = *read_model_config(folder);
    check_weights_readable(folder.config);
    if (options.check) options.check(folder);
  }
  if (files.contains("modules.json")) fetch("modules.json");
  for (const std::string& file : side_files(files, folder)) fetch(file);
  if (options.weights) {
    const bool has_shards = weights->ends_with(".json");
    if (has_shards) fetch(*weights);
    for (const std::string& file :
         has_shards ? shard_files(*folder.read_config(*weights)) : FileNames{std::string(*weights)})
      fetch_weights(repository, prefix + file, options);
  }
  return folder.folder;
}

// Other programs download only the files that they need, so one that the cache lacks may still be the
// model's. Empty if nothing is in doubt.
std::optional<CacheRecord> doubts_about(const Repository& repository, const fs::path& path,
                                        const OpenOptions& options) {
  if (path != model_folder(repository.snapshot(), options))
    return std::nullopt;  // a GGUF file has no side files
  CacheRecord record = repository.record();
  const auto own = [&](const FileNames& all) { return files_under(all, folder_prefix(options)); };
  record = {record.listing.transform(own), own(record.cached), own(record.absent)};
  const auto cached = [files = own(repository.files())](const std::string& file) {
    return files.contains(file);
  };
  const bool whole =
      record.listing &&
      std::ranges::all_of(side_files(*record.listing, {.name = repository.id(), .folder = path}), cached);
  return whole ? std::nullopt : std::optional(std::move(record));
}

Location locate_on_hub(const std::string& id, const std::string& revision, const std::string& quant,
                       const OpenOptions& options) {
  Repository repository(id, revision, options.progress, options.hub);
  fs::path projector;
  const auto fetch_all = [&]() -> fs::path {
    const FileNames& files = repository.files();
    const bool only_gguf =
        options.subfolder.empty() && !has_safetensors(files) && !gguf_models(files).empty();
    try {
      const bool is_gguf = !quant.empty() || only_gguf;
      fs::path path = is_gguf ? fetch_gguf(repository, quant, options) : fetch_folder(repository, options);
      if (is_gguf) projector = fetch_projector(repository, path, options);
      if (fs::exists(options.outline)) {
        complete_outline(repository, options.outline);
        return options.outline / path.lexically_relative(repository.snapshot());
      }
      repository.remember();
      return path;
    } catch (const fs::filesystem_error& error) {
      fail(ErrorKind::kIo, "cannot use the cache at {}: {}", error.path1().string(), error.code().message());
    }
  };

  std::optional<fs::path> cached;
  std::optional<CacheRecord> doubts;
  const std::optional<std::string_view> offline = options.offline ? "local_files_only" : offline_variable();
  try {
    const fs::path path = fetch_all();
    doubts = doubts_about(repository, path, options);
    cached = path;
  } catch (const Error& error) {
    if (offline && error.kind() != ErrorKind::kNotFound) throw;
    if (offline)
      fail(ErrorKind::kNotFound, "{} is set, and the cache lacks {}: {}{}", *offline, id, error.what(),
           repository.files().empty() ? cached_suggestion(id) : "");
  }
  const auto use_cache = [&](ErrorKind kind, const std::string& reason) -> Location {
    if (!doubts) return {*cached, {}, projector};
    const auto refuse = [=, folder = cached->string()](std::string_view what) {
      fail(kind,
           "the cache lacks {} that {} may have, and {}. Run 'plancha pull' when the Hub can be reached, or "
           "name the folder {} to use it as it is",
           what, id, reason, folder);
    };
    if (options.whole) refuse("files");
    return {*cached, [=, record = *doubts](std::string_view file) {
              if (!record.rules_out(file)) refuse(formatted("the {}", file));
            }};
  };
  if (offline) return use_cache(ErrorKind::kNotFound, formatted("{} is set", *offline));
  bool connected = false;
  try {
    repository.connect(!cached || (doubts && options.whole) ? Patience{}
                       : doubts                             ? kIfPartlyCached
                                                            : kIfCached);
    connected = true;
    return {fetch_all(), {}, projector};
  } catch (const Error& error) {
    if (!cached || error.kind() == ErrorKind::kCancelled || (connected && error.kind() != ErrorKind::kIo))
      throw;
    Location location = use_cache(ErrorKind::kIo, formatted("the Hub failed ({})", error.what()));
    if (connected || is_verbose()) log_info("using the cached {}: {}", id, error.what());
    return location;
  }
}

}  // namespace

Location locate_model(const std::string& model, const OpenOptions& options) {
  if (!stays_inside(options.subfolder))
    fail(ErrorKind::kInvalidArgument, "the subfolder '{}' leads out of the model's folder",
         options.subfolder);
  if (std::error_code unreadable; fs::exists(model, unreadable))
    return {model_folder(model, options), {}, projector_beside(model, options)};
  const HubName name = parse_hub_name(model);
  if (!name.quant.empty() && !options.subfolder.empty())
    fail(ErrorKind::kInvalidArgument, "a GGUF file's subfolder goes in its name, as in {}:FOLDER/FILE",
         name.id);
  return locate_on_hub(name.id, name.revision.value_or("main"), name.quant, options);
}

}  // namespace plancha
