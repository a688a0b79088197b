#include "plancha/files.h"

#include "api/arrays.h"
#include "base/error.h"
#include "checkpoint/export.h"
#include "checkpoint/grilly.h"
#include "checkpoint/hub.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/views.h"
#include "models/files.h"
#include "text/tokenizer.h"

namespace plancha {
namespace {

Checkpoint open_for_export(const std::string& model, const ExportOptions& options) {
  Checkpoint checkpoint{.name = "the model"};
  if (!model.empty() || options.config.empty() || options.weights.empty())
    checkpoint = models::read_model(
        model, {.weights = options.weights.empty(), .progress = file_progress(options.progress)});
  if (!options.config.empty()) checkpoint.config = Config::parse(options.config, "the config");
  if (!options.weights.empty()) checkpoint.tensors = borrow_arrays(options.weights);
  return checkpoint;
}

}  // namespace

std::string pull(const std::string& model, const PullOptions& options) {
  return locate_model(model, {.pickles = options.pytorch, .progress = file_progress(options.progress)})
      .string();
}

void export_model(const std::string& model, const std::string& output, const ExportOptions& options) {
  const bool gguf = output.ends_with(".gguf");
  const auto format = options.dtype.empty() ? std::nullopt : std::optional(parse_float_format(options.dtype));
  const auto recipe = options.quantize.empty() ? std::nullopt : std::optional(Recipe(options.quantize));
  if (recipe && !gguf)
    fail(ErrorKind::kInvalidArgument,
         "only a GGUF file holds quantised weights, and {} does not end in .gguf", output);
  Checkpoint checkpoint = open_for_export(model, options);
  if (!gguf)
    return export_folder(checkpoint, output, {format, options.tokenizer, file_progress(options.progress)});

  if (std::error_code absent; std::filesystem::equivalent(model, output, absent))
    fail(ErrorKind::kInvalidArgument, "exporting to {} would replace the model itself: name another file",
         output);
  if (!options.tokenizer) {
    checkpoint.vocabulary = nullptr;
  } else if (!checkpoint.vocabulary && text::Tokenizer::exists(checkpoint)) {
    checkpoint.vocabulary = std::make_shared<GgufVocabulary>(text::Tokenizer(checkpoint).to_gguf());
  }
  write_gguf(output, models::to_gguf(checkpoint, {recipe, format}), file_progress(options.progress));
}

void read_weights(const std::string& path, const std::function<void(const Array&)>& visit) {
  std::error_code absent;
  const bool folder = std::filesystem::is_directory(path, absent);
  const Tensors tensors = folder ? Checkpoint{.name = path, .folder = path}.read_tensors("")
                          : path.ends_with(".safetensors") ? read_safetensors(path)
                                                           : models::read_model(path).tensors;
  std::vector<std::byte> scratch;
  for (const auto& [name, stored] : tensors) {
    const Tensor tensor = info(stored.format).quantised() ? convert(stored, Format::kF32) : stored;
    visit({name,
           std::string(dtype_name(tensor.format)),
           tensor.shape,
           {tensor.source->read(0, tensor.rows(), scratch), size_t(tensor.bytes())}});
    tensor.source->evict(0, tensor.rows());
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
