#include "checkpoint/checkpoint.h"

#include "base/error.h"
#include "base/os.h"
#include "checkpoint/folder.h"
#include "checkpoint/gguf.h"
#include "checkpoint/grilly.h"
#include "checkpoint/hub.h"
#include "checkpoint/safetensors.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;

Checkpoint open_folder(const std::string& name, const fs::path& folder, bool need_weights) {
  Checkpoint checkpoint{.name = name, .folder = folder};
  if (const auto config = checkpoint.read_config(kConfigFile)) {
    checkpoint.config = *config;
  } else if (const auto exported = checkpoint.read_config(kGrillyConfigFile)) {
    checkpoint.config = from_grilly(*exported);
  } else if (need_weights || !checkpoint.find_file("tokenizer.json")) {
    fail(ErrorKind::kNotFound, "{} has no {}", name, kConfigFile);
  }
  checkpoint.generation = checkpoint.read_config("generation_config.json");
  if (const auto file = checkpoint.find_file(kVocabularyFile);
      file && !checkpoint.find_file("tokenizer.json"))
    checkpoint.vocabulary = read_gguf_vocabulary(read_gguf(*file).metadata);
  if (!need_weights) return checkpoint;
  if (const auto scheme = checkpoint.config.find("quantization_config"))
    scheme->refuse("",
                   formatted("asks for {}, which is not supported: use the float model or a GGUF file",
                             scheme->get<std::string>("quant_method", "quantised safetensors")),
                   ErrorKind::kUnsupported);
  checkpoint.tensors = checkpoint.read_tensors("");
  return checkpoint;
}

}  // namespace

std::optional<fs::path> Checkpoint::find_file(std::string_view relative) const {
  if (!stays_inside(relative))
    fail(ErrorKind::kBadFile, "{}: the name '{}' leads out of the model's folder", name, relative);
  std::error_code unreadable;
  return !folder.empty() && fs::exists(folder / relative, unreadable) ? std::optional(folder / relative)
                                                                      : std::nullopt;
}

std::optional<std::string> Checkpoint::read_file(std::string_view relative) const {
  if (const auto implied = implied_files.find(relative); implied != implied_files.end())
    return implied->second;
  const auto path = find_file(relative);
  if (!path) return std::nullopt;
  const auto file = map_model_file(*path);
  if (file->text().size() > kMaxHeaderBytes)
    fail(ErrorKind::kBadFile, "{} is over {} MiB", path->string(), kMaxHeaderBytes >> 20);
  return std::string(file->text());
}

std::optional<Config> Checkpoint::read_config(std::string_view relative) const {
  const auto text = read_file(relative);
  return text ? std::optional(Config::parse(*text, (fs::path(name) / relative).string())) : std::nullopt;
}

Tensors Checkpoint::read_tensors(std::string_view subfolder) const {
  const auto within = [&](std::string_view file) { return (fs::path(subfolder) / file).generic_string(); };
  if (const auto single = find_file(within(kWeightsFile))) return read_safetensors(*single);
  const auto index = read_config(within(kIndexFile));
  if (!index)
    refuse_weights(subfolder.empty() ? name : (fs::path(name) / subfolder).string(),
                   list_files(folder / subfolder, 0));
  Tensors all;
  for (const std::string& shard : shard_files(*index)) {
    const fs::path path = folder / within(shard);
    Tensors part = read_safetensors(path);
    all.merge(part);
    if (!part.empty())
      fail(ErrorKind::kBadFile, "{}: tensor {} is in another shard too", path.string(), part.begin()->first);
  }
  return all;
}

Checkpoint open_checkpoint(const std::string& model, const OpenOptions& options) {
  const fs::path path = locate_model(model, options);
  std::error_code unreadable;
  if (fs::is_directory(path, unreadable)) return open_folder(model, path, options.weights);
  if (path.extension() == ".safetensors")
    fail(ErrorKind::kInvalidArgument, "{} holds only weights: name the folder that has its {}", model,
         kConfigFile);
  GgufFile file = read_gguf(path);
  return {.name = model,
          .config = file.metadata,
          .tensors = std::move(file.tensors),
          .vocabulary = read_gguf_vocabulary(file.metadata)};
}

}  // namespace plancha
