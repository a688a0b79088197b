#include "checkpoint/export.h"

#include <algorithm>
#include <list>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
#include "checkpoint/folder.h"
#include "checkpoint/gguf.h"
#include "checkpoint/grilly.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/scheme.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;
using Texts = std::map<std::string, std::string, std::less<>>;

std::string pretty(const nlohmann::json& value) {
  return value.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

std::vector<std::string> copied_files(const Checkpoint& checkpoint, bool tokenizer) {
  if (checkpoint.folder.empty()) return {};
  const FileNames files = list_files(checkpoint.folder, 2);
  return tokenizer ? side_files(files, checkpoint)
                   : settings_files(files, checkpoint.read_config("modules.json"));
}

Texts small_files(const Checkpoint& checkpoint, const FolderOptions& options) {
  Texts texts = checkpoint.implied_files;
  for (const std::string& name : copied_files(checkpoint, options.tokenizer))
    texts[name] = *checkpoint.read_file(name);
  if (checkpoint.generation) texts.emplace(kGenerationFile, pretty(checkpoint.generation->json()));
  if (checkpoint.vocabulary && options.tokenizer) {
    nlohmann::json metadata;
    write_gguf_vocabulary(*checkpoint.vocabulary, metadata);
    texts[std::string(kVocabularyFile)] = gguf_header({Config(std::move(metadata), checkpoint.name)});
  }
  nlohmann::json config = without_scheme(checkpoint.config).json();
  // transformers 5 reads the first, and 4 the second.
  if (options.format) config["dtype"] = config["torch_dtype"] = dtype_name(*options.format);
  texts[std::string(kConfigFile)] = pretty(config);
  texts[std::string(kGrillyConfigFile)] = pretty(to_grilly({config, checkpoint.config.file()}).json());
  return texts;
}

// Side files or a config alone are no other model's: a program may save them before the weights.
bool holds_another_model(Checkpoint target, const Checkpoint& source, const Tensors& tensors,
                         bool in_place) try {
  const std::optional<Config> config = read_model_config(target);
  if (target.has_file(kWeightsFile) || target.has_file(kIndexFile)) {
    target.config = config.value_or(source.config);
    target.tensors = target.read_tensors("");
    return !same_weights(without_tied_copies(target), tensors);
  }
  if (target.has_file(kPickleFile) || target.has_file(kPickleIndexFile)) return !in_place;
  return config && config->find<std::string>("model_type") != source.config.find<std::string>("model_type");
} catch (const Error&) {
  return true;
}

// The files of the model in `target` that an export does not replace. With `side`, not only its shards.
FileNames leftovers(const Checkpoint& target, const Texts& texts, bool side) {
  const FileNames files = list_files(target.folder, 2);
  FileNames names;
  const auto add = [&](const auto& more) { names.insert(more.begin(), more.end()); };
  if (side) add(tokenizer_files(files)), add(settings_files(files, std::nullopt));
  names.emplace(kIndexFile), names.emplace(kModelOptFile);
  try {
    if (side) add(side_files(files, target));
    if (const auto index = target.read_config(kIndexFile)) add(shard_files(*index));
  } catch (const Error&) {
    // What a damaged list names is out of force once the list has gone.
  }
  std::erase_if(names, [&](const std::string& name) {
    return !files.contains(name) || texts.contains(name) || name == kWeightsFile;
  });
  return names;
}

void write_folder(const fs::path& folder, const Tensors& tensors, const Texts& texts, const FileNames& stale,
                  const FileProgress& progress) {
  fs::create_directories(folder);
  std::list<AtomicFile> staged;
  for (const auto& [name, text] : texts) {
    fs::create_directories((folder / name).parent_path());
    staged.emplace_back(folder / name).write(text);
  }
  write_safetensors(folder / kWeightsFile, tensors, progress);
  for (const std::string& name : stale) fs::remove(folder / name);
  for (AtomicFile& file : staged) file.commit();
}

}  // namespace

std::string_view dtype_name(Format format) {
  return format == Format::kF32 ? "float32" : format == Format::kF16 ? "float16" : "bfloat16";
}

Tensors without_tied_copies(const Checkpoint& checkpoint) {
  Tensors tensors = checkpoint.tensors;
  if (tensors.contains("shared.weight"))
    for (const char* copy : {"encoder.embed_tokens.weight", "decoder.embed_tokens.weight"})
      tensors.erase(copy);
  if (!to_grilly(checkpoint.config).get("architecture").get<bool>("tie_word_embeddings")) return tensors;

  const auto table = std::ranges::find_if(tensors, [](const auto& entry) {
    return std::ranges::any_of(
        std::array{"embed_tokens.weight", "word_embeddings.weight", "wte.weight", "shared.weight"},
        [&](const char* ending) { return entry.first.ends_with(ending); });
  });
  for (const char* head : {"lm_head.weight", "cls.predictions.decoder.weight", "lm_head.decoder.weight",
                           "vocab_projector.weight"})
    if (table != tensors.end() && tensors.contains(head) && same_bytes(table->second, tensors.at(head)))
      tensors.erase(head);
  return tensors;
}

bool same_weights(const Tensors& stored, const Tensors& source) {
  return std::ranges::equal(stored, source, [](const auto& old, const auto& fresh) {
    return old.first == fresh.first && same_bytes(old.second, convert(fresh.second, old.second.format));
  });
}

void refuse_to_replace(const fs::path& output, std::string_view what) {
  fail(ErrorKind::kInvalidArgument,
       "exporting to {} would replace {}: name another output, or ask to overwrite it", output.string(),
       what);
}

void export_folder(const Checkpoint& checkpoint, const fs::path& folder, const FolderOptions& options) {
  const Checkpoint target{.name = folder.string(), .folder = folder};
  std::error_code absent;
  const bool in_place = fs::equivalent(checkpoint.folder, folder, absent);
  Tensors tensors = without_tied_copies(checkpoint);
  if (!options.overwrite && holds_another_model(target, checkpoint, tensors, in_place))
    refuse_to_replace(folder, "another model");
  if (!options.overwrite && (target.has_file(kWeightsFile) || target.has_file(kIndexFile)) &&
      find_scheme(read_model_config(target).value_or(Config())))
    refuse_to_replace(folder, "quantised weights");
  for (auto& [name, tensor] : tensors) {
    const Format format =
        options.format.value_or(info(tensor.format).quantised() ? Format::kF32 : tensor.format);
    if (in_place && !options.overwrite && format != tensor.format && target.has_file(kWeightsFile))
      refuse_to_replace(folder, "its own weights");
    tensor = convert(tensor, format);
  }
  const Texts texts = small_files(checkpoint, options);
  try {
    write_folder(folder, tensors, texts,
                 options.overwrite ? leftovers(target, texts, !in_place) : FileNames(), options.progress);
  } catch (const fs::filesystem_error& error) {
    fail(ErrorKind::kIo, "cannot write {}: {}", error.path1().string(), error.code().message());
  }
  for (const std::string& name : copied_files(target, options.tokenizer))
    if (!texts.contains(name))
      log_info("{} was there before the export, and will be read as part of this model",
               (folder / name).string());
}

}  // namespace plancha
