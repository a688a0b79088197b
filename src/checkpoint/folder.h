#pragma once

#include <set>

#include "checkpoint/checkpoint.h"

// Which of a Hugging Face folder's files make up a model. Names are relative, with forward slashes.
namespace plancha {

using FileNames = std::set<std::string, std::less<>>;

constexpr std::string_view kConfigFile = "config.json", kGrillyConfigFile = "grilly_config.json";
constexpr std::string_view kWeightsFile = "model.safetensors", kIndexFile = "model.safetensors.index.json";
constexpr std::string_view kGenerationFile = "generation_config.json";
constexpr std::string_view kAdapterConfigFile = "adapter_config.json",
                           kAdapterWeightsFile = "adapter_model.safetensors";
/// Where ModelOpt says how it quantised a model, if config.json does not.
constexpr std::string_view kModelOptFile = "hf_quant_config.json";
constexpr std::string_view kPickleFile = "pytorch_model.bin",
                           kPickleIndexFile = "pytorch_model.bin.index.json";

/// In a folder exported from a GGUF file: its vocabulary, as a GGUF file with no tensors.
constexpr std::string_view kVocabularyFile = "tokenizer.gguf";

/// Whether a name from a stranger stays inside the folder that it is joined to.
bool stays_inside(std::string_view name);

/// The files in a folder and its subfolders, `depth` levels down at most.
FileNames list_files(const std::filesystem::path& folder, int depth);
/// What a folder itself holds, in order. Empty if it cannot be read.
std::vector<std::filesystem::path> children_of(const std::filesystem::path& folder);

inline bool has_safetensors(const FileNames& files) {
  return files.contains(kWeightsFile) || files.contains(kIndexFile) || files.contains(kAdapterWeightsFile);
}
/// Of `files`, those of the tokenizer and the chat templates.
std::vector<std::string> tokenizer_files(const FileNames& files);
/// Of `files`, the generation and sentence-transformers files, with the weights of modules such as Dense.
std::vector<std::string> settings_files(const FileNames& files, const std::optional<Config>& modules);
/// Both kinds, of `files`, as the modules.json in `folder` has it.
std::vector<std::string> side_files(const FileNames& files, const Checkpoint& folder);
/// The files that an index names.
FileNames shard_files(const Config& index);

/// Says why a folder of these files has no weights that we can read.
[[noreturn]] void refuse_weights(std::string_view model, const FileNames& files);

}  // namespace plancha
