#include "checkpoint/checkpoint.h"

#include "base/error.h"
#include "base/os.h"
#include "checkpoint/folder.h"
#include "checkpoint/gguf.h"
#include "checkpoint/grilly.h"
#include "checkpoint/hub.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/scheme.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;

Checkpoint open_folder(Checkpoint checkpoint, bool need_weights) {
  if (const auto config = read_model_config(checkpoint)) {
    checkpoint.config = *config;
  } else if (need_weights || tokenizer_files(list_files(checkpoint.folder, 0)).empty()) {
    fail(ErrorKind::kNotFound, "{} has no {}", checkpoint.name, kConfigFile);
  }
  if (checkpoint.has_file(kGenerationFile)) checkpoint.generation = checkpoint.read_config(kGenerationFile);
  if (checkpoint.has_file(kVocabularyFile) && !checkpoint.has_file("tokenizer.json"))
    checkpoint.vocabulary = read_gguf_vocabulary(read_gguf(checkpoint.folder / kVocabularyFile).metadata);
  if (!need_weights) return checkpoint;
  checkpoint.tensors = checkpoint.read_tensors("");
  return checkpoint;
}

Checkpoint open_located(const std::string& model, const Location& location, const OpenOptions& options) {
  const auto& [path, confirm_absent, projector] = location;
  std::error_code unreadable;
  if (fs::is_directory(path, unreadable))
    return open_folder({.name = model, .folder = path, .confirm_absent = confirm_absent}, options.weights);
  if (path.extension() == ".safetensors")
    fail(ErrorKind::kInvalidArgument, "{} holds only weights: name the folder that has its {}", model,
         kConfigFile);
  GgufFile file = read_gguf(path);
  return {.name = model,
          .config = file.metadata,
          .tensors = std::move(file.tensors),
          .vocabulary = read_gguf_vocabulary(file.metadata),
          .projector = projector};
}

Checkpoint open_base(const Checkpoint& adapter, OpenOptions options) {
  constexpr std::string_view kKey = "base_model_name_or_path";
  const Config settings = *adapter.read_config(kAdapterConfigFile);
  auto base = settings.get<std::string>(kKey, "");
  if (base.empty()) settings.refuse(kKey, "is missing: name the base model, with this as its lora");
  std::error_code unreadable;
  if (!fs::exists(base, unreadable)) {
    if (const auto revision = settings.find<std::string>("revision")) base += "@" + *revision;
  } else if (!fs::exists(adapter.name, unreadable)) {
    settings.refuse(kKey, "is a path on this machine, which an adapter from the Hub may not name");
  }
  options.subfolder.clear();
  try {
    return open_located(base, locate_model(base, options), options);
  } catch (const Error& error) {
    fail(error.kind(), "the base of the adapter {}: {}", adapter.name, error.what());
  }
}

// Training may have changed the tokenizer or the chat template, which are then saved with the adapter.
Checkpoint open_adapted(const Checkpoint& adapter, const OpenOptions& options) {
  const bool whole = adapter.has_file(kWeightsFile) || adapter.has_file(kIndexFile);
  Checkpoint base = whole ? open_folder(adapter, options.weights) : open_base(adapter, options);
  if (adapter.has_file("tokenizer.json") && !base.folder.empty())
    base.folder = adapter.folder, base.confirm_absent = adapter.confirm_absent, base.vocabulary = nullptr;
  if (adapter.has_file(kGenerationFile)) base.generation = adapter.read_config(kGenerationFile);
  base.name = adapter.name;
  base.adapter = adapter.folder;
  return base;
}

}  // namespace

std::optional<Config> read_model_config(const Checkpoint& folder) {
  if (!folder.has_file(kConfigFile))
    return folder.read_config(kGrillyConfigFile).transform([](const Config& it) { return from_grilly(it); });
  const Config config = *folder.read_config(kConfigFile);
  if (folder.has_file(kGrillyConfigFile) && is_stub(config))
    return from_grilly(*folder.read_config(kGrillyConfigFile), config);
  return folder.has_file(kModelOptFile) ? with_model_opt(config, *folder.read_config(kModelOptFile)) : config;
}

void check_weights_readable(const Config& config) { read_scheme(config); }

bool Checkpoint::has_file(std::string_view relative) const {
  if (!stays_inside(relative))
    fail(ErrorKind::kBadFile, "{}: the name '{}' leads out of the model's folder", name, relative);
  std::error_code unreadable;
  // A link that leads nowhere counts, so that reading it fails and says why.
  return folder.empty() ? implied_files.contains(relative)
                        : fs::exists(fs::symlink_status(folder / relative, unreadable));
}

std::optional<fs::path> Checkpoint::find_file(std::string_view relative) const {
  if (has_file(relative) && !folder.empty()) return folder / relative;
  if (confirm_absent) confirm_absent(relative);
  return std::nullopt;
}

std::optional<std::string> Checkpoint::read_file(std::string_view relative) const {
  if (const auto implied = implied_files.find(relative); implied != implied_files.end())
    return implied->second;
  const auto path = find_file(relative);
  if (!path) return std::nullopt;
  const auto file = open_model_file(*path);
  if (file->size() > kMaxHeaderBytes)
    fail(ErrorKind::kBadFile, "{} is over {} MiB", path->string(), kMaxHeaderBytes >> 20);
  return file->text();
}

std::optional<Config> Checkpoint::read_config(std::string_view relative) const {
  const auto text = read_file(relative);
  return text ? std::optional(Config::parse(*text, (fs::path(name) / relative).string())) : std::nullopt;
}

Tensors Checkpoint::read_tensors(std::string_view subfolder) const {
  const auto within = [&](std::string_view file) { return (fs::path(subfolder) / file).generic_string(); };
  const auto scheme = subfolder.empty() ? read_scheme(config) : std::nullopt;
  const auto whole = [&](Tensors all) { return scheme ? assemble(std::move(all), *scheme, name) : all; };
  if (has_file(within(kWeightsFile)))
    return whole(read_safetensors(folder / within(kWeightsFile), scheme.has_value()));
  const auto index = read_config(within(kIndexFile));
  if (!index)
    refuse_weights(subfolder.empty() ? name : (fs::path(name) / subfolder).string(),
                   list_files(folder / subfolder, 0));
  Tensors all;
  for (const std::string& shard : shard_files(*index)) {
    const fs::path path = folder / within(shard);
    Tensors part = read_safetensors(path, scheme.has_value());
    all.merge(part);
    if (!part.empty())
      fail(ErrorKind::kBadFile, "{}: tensor {} is in another shard too", path.string(), part.begin()->first);
  }
  return whole(std::move(all));
}

Checkpoint open_checkpoint(const std::string& model, const OpenOptions& options) {
  const Location location = locate_model(model, options);
  const Checkpoint folder{.name = model, .folder = location.path, .confirm_absent = location.confirm_absent};
  return folder.has_file(kAdapterConfigFile) ? open_adapted(folder, options)
                                             : open_located(model, location, options);
}

}  // namespace plancha
