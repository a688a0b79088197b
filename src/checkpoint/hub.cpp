#include "checkpoint/hub.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/gguf.h"
#include "checkpoint/hub_settings.h"
#include "checkpoint/repository.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;

using namespace std::chrono_literals;

// The less of a model the cache has, the longer the Hub is waited for.
constexpr Patience kIfCached{1, 1500ms}, kIfPartlyCached{3, 5s};

// NAME or OWNER/NAME, by the Hub's rules.
bool is_hub_id(std::string_view id) {
  const std::string parts = formatted("/{}/", lower_case(id));
  const auto holds = [&](const char* text) { return parts.find(text) != parts.npos; };
  return parts.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.-/") == parts.npos &&
         std::ranges::count(id, '/') <= 1 &&
         std::ranges::none_of(std::array{"//", "--", "..", "/.", "/-", "./", "-/", ".gguf/"}, holds);
}

// Whether `word` stands by itself in a file's name: Q6_K is not in Q6_K_L, nor F16 in BF16.
bool names(const std::string& file, const std::string& word) {
  const std::string name = "/" + lower_case(file) + "/";
  for (size_t at = 0; (at = name.find(lower_case(word), at + 1)) != name.npos;)
    if (std::string_view("/-._").find(name[at - 1]) != name.npos &&
        std::string_view("/-.").find(name[at + word.size()]) != name.npos)
      return true;
  return false;
}

// The first part of each language model among the files.
std::vector<std::string> gguf_models(const FileNames& files) {
  std::vector<std::string> models;
  for (const std::string& file : files)
    if (file.ends_with(".gguf") && file != kVocabularyFile && !names(file, "mmproj") &&
        !names(file, "imatrix") && gguf_parts(file)[0] == file)
      models.push_back(file);
  return models;
}

// False until the header has arrived. Only what is unsupported is refused: what else is wrong may be due to
// the weights and parts that are still to come.
bool check_gguf(const fs::path& partial, int64_t size, const std::string& name, bool first_part,
                const OpenOptions& options) {
  try {
    const std::optional<GgufFile> file = read_gguf_start(partial, size);
    if (file && first_part) options.check({.name = name, .config = file->metadata, .tensors = file->tensors});
    return file.has_value();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported) return true;
    std::string_view cause = error.what();
    if (cause.starts_with(partial.string() + ": ")) cause.remove_prefix(partial.string().size() + 2);
    fail(error.kind(), "{}: {}", name, cause);
  }
}

fs::path fetch_gguf(Repository& repository, const std::string& quant, const OpenOptions& options) {
  const std::vector<std::string> all = gguf_models(repository.files());
  if (all.empty())
    fail(ErrorKind::kNotFound, "{} has no GGUF file: --quantize makes a quantised model of a float one",
         repository.id());
  std::vector<std::string> matches = all;
  std::erase_if(matches, [&](const std::string& file) { return quant.empty() || !names(file, quant); });
  if (repository.files().contains(quant)) matches = {quant};
  if (matches.size() != 1)
    fail(ErrorKind::kNotFound, "name one GGUF file as {}:QUANT or {}:FILE; there are {}", repository.id(),
         repository.id(), join(matches.empty() ? all : matches, ", "));
  for (const std::string& part : gguf_parts(matches[0]))
    repository.fetch(part, [&](const fs::path& partial, int64_t size) {
      return !options.check ||
             check_gguf(partial, size, repository.id() + "/" + part, part == matches[0], options);
    });
  return repository.snapshot() / matches[0];
}

fs::path fetch_folder(Repository& repository, const OpenOptions& options) {
  const FileNames& files = repository.files();
  const std::array candidates = {kWeightsFile, kIndexFile, kPickleFile, kPickleIndexFile};
  const auto readable = std::span(candidates).first(options.pickles ? 4 : 2);
  const auto weights =
      std::ranges::find_if(readable, [&](std::string_view file) { return files.contains(file); });
  if (options.weights && weights == readable.end()) refuse_weights(repository.id(), files);
  const bool exported = !files.contains(kConfigFile) && files.contains(kGrillyConfigFile);
  repository.fetch(std::string(exported ? kGrillyConfigFile : kConfigFile));
  Checkpoint folder{.name = repository.id(), .folder = repository.snapshot()};
  if (options.weights) {
    folder.config = *read_model_config(folder);
    check_weights_readable(folder.config);
    if (options.check) options.check(folder);
  }
  if (files.contains("modules.json")) repository.fetch("modules.json");
  for (const std::string& file : side_files(files, folder)) repository.fetch(file);
  if (options.weights) {
    repository.fetch(std::string(*weights));
    if (weights->ends_with(".json"))
      for (const std::string& shard : shard_files(*folder.read_config(*weights))) repository.fetch(shard);
  }
  return repository.snapshot();
}

// Other programs download only the files that they need, so one that the cache lacks may still be the
// model's. Empty if nothing is in doubt.
std::optional<CacheRecord> doubts_about(const Repository& repository, const fs::path& path) {
  if (path != repository.snapshot()) return std::nullopt;  // a GGUF file has no side files
  CacheRecord record = repository.record();
  const auto cached = [&](const std::string& file) { return repository.files().contains(file); };
  const bool whole =
      record.listing &&
      std::ranges::all_of(side_files(*record.listing, {.name = repository.id(), .folder = path}), cached);
  return whole ? std::nullopt : std::optional(std::move(record));
}

Location locate_on_hub(const std::string& id, const std::string& revision, const std::string& quant,
                       const OpenOptions& options) {
  Repository repository(id, revision, options.progress);
  const auto fetch_all = [&] {
    const FileNames& files = repository.files();
    const bool only_gguf =
        !files.contains(kWeightsFile) && !files.contains(kIndexFile) && !gguf_models(files).empty();
    try {
      fs::path path = !quant.empty() || only_gguf ? fetch_gguf(repository, quant, options)
                                                  : fetch_folder(repository, options);
      repository.remember();
      return path;
    } catch (const fs::filesystem_error& error) {
      fail(ErrorKind::kIo, "cannot use the cache at {}: {}", error.path1().string(), error.code().message());
    }
  };

  std::optional<fs::path> cached;
  std::optional<CacheRecord> doubts;
  const std::optional<std::string_view> offline = offline_variable();
  try {
    const fs::path path = fetch_all();
    doubts = doubts_about(repository, path);
    cached = path;
  } catch (const Error& error) {
    if (offline && error.kind() != ErrorKind::kNotFound) throw;
    if (offline)
      fail(ErrorKind::kNotFound, "{} is set, and the cache lacks {}: {}", *offline, id, error.what());
  }
  const auto use_cache = [&](ErrorKind kind, const std::string& reason) -> Location {
    if (!doubts) return {*cached};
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
    return {fetch_all()};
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
  if (std::error_code unreadable; fs::exists(model, unreadable)) return {model};
  std::string id = model;
  const auto cut_after = [&](char mark, const char* otherwise) {
    const size_t at = id.find(mark);
    std::string rest = at == id.npos ? otherwise : id.substr(at + 1);
    id = id.substr(0, at);
    return rest;
  };
  const std::string quant = cut_after(':', ""), revision = cut_after('@', "main");
  if (!is_hub_id(id))
    fail(ErrorKind::kNotFound, "model '{}' was not found: it is no file, folder or Hub id", model);
  if (revision.empty() || !stays_inside(revision))
    fail(ErrorKind::kInvalidArgument, "'{}' is not a revision", revision);
  return locate_on_hub(id, revision, quant, options);
}

}  // namespace plancha
