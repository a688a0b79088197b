#pragma once

#include <filesystem>

#include "checkpoint/config.h"
#include "checkpoint/gguf_vocabulary.h"
#include "checkpoint/storage.h"

namespace plancha {

/// A model's files. Cheap to move; tensors are read on demand. A GGUF file's `config` is its metadata, and
/// its tensors have GGUF's names, until models::from_gguf gives both Hugging Face's. One made in memory needs
/// only `name`, `config` and `tensors`.
struct Checkpoint {
  std::string name;  // as the user gave it
  Config config;
  /// generation_config.json, or a GGUF file's end tokens and sampling defaults under its keys.
  std::optional<Config> generation;
  /// As the file names them, with or without the base model's prefix. Integer buffers such as
  /// position_ids are left out.
  Tensors tensors;
  std::shared_ptr<const GgufVocabulary> vocabulary;  // of a GGUF file that has one
  std::filesystem::path folder;                      // of the side files; empty for GGUF
  /// What a GGUF embedder's metadata says, as the sentence-transformers files that would say it.
  std::map<std::string, std::string, std::less<>> implied_files;
  /// Set if the folder is a part of a model in the Hub's cache. It throws for a file that the model may have.
  std::function<void(std::string_view relative)> confirm_absent;
  std::filesystem::path projector;  // the mmproj file that holds a GGUF model's tower, if there is one
  /// If the name is a PEFT adapter's: its folder. The config and the tensors are then its base model's.
  std::filesystem::path adapter;
  Tensors gguf_tensors;  // of a GGUF file, as it names them, once `tensors` has Hugging Face's names

  /// Whether a side file is at hand. Where its absence would change a result, ask find_file.
  bool has_file(std::string_view relative) const;
  /// A side file, such as "tokenizer.json" or "1_Pooling/config.json"; empty if there is none.
  /// It is an error if that is in doubt, or if the name would leave the folder.
  std::optional<std::filesystem::path> find_file(std::string_view relative) const;
  std::optional<std::string> read_file(std::string_view relative) const;
  std::optional<Config> read_config(std::string_view relative) const;
  /// The weights in a subfolder, such as a sentence-transformers module's "2_Dense". The folder's own
  /// are put together as `config` says that they are quantised.
  Tensors read_tensors(std::string_view subfolder) const;
};

/// What a caller says in place of the environment; see hub_settings.h.
struct HubAccess {
  std::filesystem::path cache_folder;
  std::optional<std::string> token;
};

struct OpenOptions {
  bool weights = true;    // false: `tensors` may be empty, and safetensors files are not downloaded
  bool pickles = false;   // for locate_model: with no safetensors, download pytorch_model.bin
  bool whole = false;     // every side file must be at hand, and not only those that come to be read
  bool offline = false;   // use the cache alone, as with HF_HUB_OFFLINE
  FileProgress progress;  // of downloads
  /// Sees the config, and a GGUF file's tensors' shapes, before any weights are downloaded, and throws to
  /// refuse the model.
  std::function<void(const Checkpoint&)> check;
  HubAccess hub;
  std::string subfolder;  // that holds the model
  std::string mmproj;     // as in LoadOptions
  /// If set, weights that the cache lacks are not downloaded, and this folder is made as outline.h says.
  std::filesystem::path outline;
};

/// A folder's config.json, or what its grilly_config.json says in those terms if that is missing or a
/// stub. Empty if it has neither.
std::optional<Config> read_model_config(const Checkpoint& folder);
/// Throws if the config says that the weights are stored in a way that we cannot read.
void check_weights_readable(const Config& config);

/// `model` is a folder, a .gguf file, or a name on the Hub as parse_hub_name takes it.
Checkpoint open_checkpoint(const std::string& model, const OpenOptions& options = {});

}  // namespace plancha
