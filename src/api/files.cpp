#include "plancha/files.h"

#include "api/arrays.h"
#include "api/loading.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/cache.h"
#include "checkpoint/export.h"
#include "checkpoint/grilly.h"
#include "checkpoint/hub.h"
#include "checkpoint/removal.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/views.h"
#include "models/files.h"
#include "text/tokenizer.h"

namespace plancha {
namespace {

// Any model can be copied to a folder, but a GGUF file needs its family's code.
Checkpoint open_for_export(const std::string& model, const ExportOptions& options, bool gguf) {
  Checkpoint checkpoint{.name = "the model"};
  if (!model.empty() || options.config.empty() || options.weights.empty())
    checkpoint =
        models::read_model(model, {.weights = options.weights.empty(),
                                   .whole = true,
                                   .progress = file_progress(options.progress),
                                   .check = gguf && options.config.empty() ? models::check_stored : nullptr});
  if (!checkpoint.adapter.empty())
    fail(ErrorKind::kUnsupported, "{} is an adapter: to export it, merge it into its base with peft", model);
  if (!options.config.empty()) checkpoint.config = Config::parse(options.config, "the config");
  if (!options.weights.empty()) checkpoint.tensors = borrow_arrays(options.weights);
  return checkpoint;
}

void check_replaceable(const std::string& output, const Checkpoint& checkpoint) {
  std::error_code absent;
  if (!std::filesystem::is_regular_file(output, absent) || std::filesystem::is_empty(output, absent)) return;
  for (const std::string& source : {checkpoint.name, checkpoint.config.file()})
    if (std::filesystem::equivalent(source, output, absent)) refuse_to_replace(output, "the model itself");
  const Tensors tensors = models::to_gguf(checkpoint, {}).tensors;
  bool same = false;
  try {
    same = same_weights(read_gguf(output).tensors, tensors);
  } catch (const Error&) {
    refuse_to_replace(output, "another file");
  }
  if (!same) refuse_to_replace(output, "another model");
}

}  // namespace

std::string pull(const std::string& model, const PullOptions& options) {
  return locate_model(
             model, {.pickles = options.pytorch,
                     .whole = true,
                     .progress = file_progress(options.progress),
                     .check = options.pytorch ? nullptr : models::check_stored})  // PyTorch's are for export
      .path.string();
}

std::vector<CachedModel> cached_models() {
  std::vector<CachedModel> models;
  for (const CacheEntry& entry : cache_entries()) {
    try {
      ModelInfo info = describe_model(entry.address(), {.local_files_only = true});
      info.name = entry.name;
      models.push_back({entry.name, entry.path.string(), entry.bytes, entry.modified, std::move(info)});
    } catch (const Error& error) {
      log_debug("{} cannot run: {}", entry.name, error.what());
    }
  }
  return models;
}

Removal remove_model(const std::string& model, bool dry_run) { return remove_from_cache(model, dry_run); }

void export_model(const std::string& model, const std::string& output, const ExportOptions& options) {
  const bool gguf = output.ends_with(".gguf");
  const auto format = options.dtype.empty() ? std::nullopt : std::optional(parse_float_format(options.dtype));
  const auto recipe = options.quantize.empty() ? std::nullopt : std::optional(Recipe(options.quantize));
  if (recipe && !gguf)
    fail(ErrorKind::kInvalidArgument,
         "only a GGUF file holds quantised weights, and {} does not end in .gguf", output);
  Checkpoint checkpoint = open_for_export(model, options, gguf);
  if (!gguf)
    return export_folder(checkpoint, output,
                         {format, options.tokenizer, file_progress(options.progress), options.overwrite});

  if (gguf_parts(output).size() > 1)
    fail(ErrorKind::kInvalidArgument, "{} is named as a part of a split model, but an export is one file",
         output);
  if (!options.tokenizer) {
    checkpoint.vocabulary = nullptr;
  } else if (!checkpoint.vocabulary && text::Tokenizer::exists(checkpoint)) {
    checkpoint.vocabulary = std::make_shared<GgufVocabulary>(text::Tokenizer(checkpoint).to_gguf());
  }
  if (!options.overwrite) check_replaceable(output, checkpoint);
  write_gguf(output, models::to_gguf(checkpoint, {recipe, format}), file_progress(options.progress));
}

void read_weights(const std::string& path, const std::function<void(const Array&)>& visit) {
  std::error_code absent;
  const bool folder = std::filesystem::is_directory(path, absent);
  Checkpoint files{.name = path, .folder = path};
  if (folder) files.config = read_model_config(files).value_or(Config());
  const Tensors tensors = folder                           ? files.read_tensors("")
                          : path.ends_with(".safetensors") ? read_safetensors(path)
                                                           : models::read_model(path).tensors;
  std::vector<std::byte> scratch;
  for (const auto& [name, stored] : tensors) {
    const Tensor tensor = info(stored.format).quantised() ? convert(stored, Format::kF32) : stored;
    visit({name,
           std::string(dtype_name(tensor.format)),
           tensor.shape,
           {tensor.source->read(0, tensor.rows(), scratch), size_t(tensor.bytes())}});
  }
}

void write_weights(const std::string& path, std::span<const Array> weights) {
  write_safetensors(path, borrow_arrays(weights));
}

std::string to_grilly_config(const std::string& config) {
  return to_grilly(Config::parse(config, "the config")).dump();
}

std::string from_grilly_config(const std::string& grilly_config) {
  return from_grilly(Config::parse(grilly_config, "the config")).dump();
}

std::string grilly_layers(const std::string& grilly_config) {
  return grilly_layer_map(Config::parse(grilly_config, "the config")).dump();
}

}  // namespace plancha
