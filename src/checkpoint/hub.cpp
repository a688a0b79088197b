#include "checkpoint/hub.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
#include "base/strings.h"
#include "checkpoint/gguf.h"
#include "checkpoint/repository.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kPatienceIfCached(1500), kNoLimit(0);

// NAME or OWNER/NAME, by the Hub's rules.
bool is_hub_id(std::string_view id) {
  const std::string parts = formatted("/{}/", lower_case(id));
  const auto holds = [&](const char* text) { return parts.find(text) != parts.npos; };
  return parts.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.-/") == parts.npos &&
         std::ranges::count(id, '/') <= 1 &&
         std::ranges::none_of(std::array{"//", "--", "..", "/.", "/-", "./", "-/", ".gguf/"}, holds);
}

bool is_offline() {
  const std::string value = lower_case(environment("HF_HUB_OFFLINE").value_or(""));
  return value == "1" || value == "true" || value == "yes" || value == "on";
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

fs::path fetch_gguf(Repository& repository, const std::string& quant) {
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
  for (const std::string& part : gguf_parts(matches[0])) repository.fetch(part);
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
  for (const std::string& file : tokenizer_files(files)) repository.fetch(file);

  const Checkpoint folder{.name = repository.id(), .folder = repository.snapshot()};
  const auto fetch_config = [&](std::string_view file) {
    if (files.contains(file)) repository.fetch(std::string(file));
    return folder.read_config(file);
  };
  for (const std::string& file : settings_files(files, fetch_config("modules.json"))) repository.fetch(file);
  if (options.weights) {
    repository.fetch(std::string(*weights));
    if (weights->ends_with(".json"))
      for (const std::string& shard : shard_files(*fetch_config(*weights))) repository.fetch(shard);
  }
  return repository.snapshot();
}

fs::path locate_on_hub(const std::string& id, const std::string& revision, const std::string& quant,
                       const OpenOptions& options) {
  Repository repository(id, revision, options.progress);
  const auto fetch_all = [&] {
    const FileNames& files = repository.files();
    const bool only_gguf =
        !files.contains(kWeightsFile) && !files.contains(kIndexFile) && !gguf_models(files).empty();
    try {
      fs::path path =
          !quant.empty() || only_gguf ? fetch_gguf(repository, quant) : fetch_folder(repository, options);
      repository.remember();
      return path;
    } catch (const fs::filesystem_error& error) {
      fail(ErrorKind::kIo, "cannot use the cache at {}: {}", error.path1().string(), error.code().message());
    }
  };

  std::optional<fs::path> cached;
  try {
    cached = fetch_all();
  } catch (const Error& error) {
    if (is_offline())
      fail(ErrorKind::kNotFound, "HF_HUB_OFFLINE is set, and the cache lacks {}: {}", id, error.what());
  }
  if (is_offline()) return *cached;
  bool connected = false;
  try {
    repository.connect(cached ? kPatienceIfCached : kNoLimit);
    connected = true;
    return fetch_all();
  } catch (const Error& error) {
    if (!cached || (connected && error.kind() != ErrorKind::kIo)) throw;
    if (connected || is_verbose()) log_info("using the cached {}: {}", id, error.what());
    return *cached;
  }
}

}  // namespace

fs::path locate_model(const std::string& model, const OpenOptions& options) {
  if (std::error_code unreadable; fs::exists(model, unreadable)) return model;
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
