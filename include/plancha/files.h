#pragma once

#include <functional>
#include <span>
#include <string>

#include "plancha/load.h"

// A model's files, with no device involved.
namespace plancha {

struct PullOptions {
  bool pytorch = false;  // if there are no safetensors files, take pytorch_model.bin, which only torch reads
  ProgressCallback progress;
};

/// Downloads what the cache lacks of a model, and returns the path of its folder or GGUF file.
/// A model that cannot run is refused before its weights are downloaded.
std::string pull(const std::string& model, const PullOptions& options = {});

struct CachedModel {
  std::string name;      // as any function here takes it
  std::string path;      // of its folder or GGUF file
  int64_t bytes = 0;     // of its files
  int64_t modified = 0;  // when the last of them arrived, in seconds since 1970
  ModelInfo info;
};

/// The models in the Hub's cache that Plancha can run, newest first. It makes no request.
std::vector<CachedModel> cached_models();

struct Removal {
  std::string folder;              // the repository's, in the cache
  std::vector<std::string> files;  // as COMMIT/NAME
  int64_t bytes = 0;               // that are freed
};

/// Deletes a model from the Hub's cache, at every revision unless it names one, or with `dry_run` only says
/// what would go. Other quantisations stay, and so do files that another model shares.
Removal remove_model(const std::string& model, bool dry_run = false);

struct ExportOptions {
  std::string dtype;     // "float32", "float16" or "bfloat16"; empty keeps what is stored
  std::string quantize;  // "q8_0", "q4_0" or "q4_k_m"; for a GGUF file
  bool tokenizer = true;
  std::string config;              // if given, the text of a config.json to use instead of the model's
  std::span<const Array> weights;  // likewise
  ProgressCallback progress;
  /// Replace another model, or the source itself, at the output. Its files that would be read as part of the
  /// new model are deleted.
  bool overwrite = false;
};

/// Writes a GGUF file if `output` ends in .gguf, else a self-contained folder. Files appear whole or not at
/// all. An output that holds other weights is refused. `model` may be empty if the options have config and
/// weights.
void export_model(const std::string& model, const std::string& output, const ExportOptions& options = {});

/// Calls `visit` with each float tensor of a .safetensors file or a model. Quantised ones come as float32.
/// The array's data is valid during the call.
void read_weights(const std::string& path, const std::function<void(const Array&)>& visit);
/// Writes a .safetensors file.
void write_weights(const std::string& path, std::span<const Array> weights);

/// Between the text of a config.json and that of a grilly_config.json.
std::string to_grilly_config(const std::string& config);
std::string from_grilly_config(const std::string& grilly_config);
/// The JSON list that a grilly_config.json's model_type and architecture imply for its layer_map.
std::string grilly_layers(const std::string& grilly_config);

}  // namespace plancha
