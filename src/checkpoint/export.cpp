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
#include "checkpoint/views.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;
using Texts = std::map<std::string, std::string, std::less<>>;

std::string pretty(const nlohmann::json& value) {
  return value.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

std::vector<std::string> side_files(const Checkpoint& checkpoint, bool tokenizer) {
  if (checkpoint.folder.empty()) return {};
  const FileNames files = list_files(checkpoint.folder, 2);
  std::vector<std::string> names = settings_files(files, checkpoint.read_config("modules.json"));
  if (tokenizer) std::ranges::copy(tokenizer_files(files), std::back_inserter(names));
  return names;
}

Texts small_files(const Checkpoint& checkpoint, const FolderOptions& options) {
  Texts texts = checkpoint.implied_files;
  for (const std::string& name : side_files(checkpoint, options.tokenizer))
    texts[name] = *checkpoint.read_file(name);
  if (checkpoint.generation) texts.emplace("generation_config.json", pretty(checkpoint.generation->json()));
  if (checkpoint.vocabulary && options.tokenizer) {
    nlohmann::json metadata;
    write_gguf_vocabulary(*checkpoint.vocabulary, metadata);
    texts[std::string(kVocabularyFile)] = gguf_header({Config(std::move(metadata), checkpoint.name)});
  }
  nlohmann::json config = checkpoint.config.json();
  // transformers 5 reads the first, and 4 the second.
  if (options.format) config["dtype"] = config["torch_dtype"] = dtype_name(*options.format);
  texts[std::string(kConfigFile)] = pretty(config);
  texts[std::string(kGrillyConfigFile)] = pretty(to_grilly({config, checkpoint.config.file()}).json());
  return texts;
}

void write_folder(const fs::path& folder, const Tensors& tensors, const Texts& texts,
                  const FileProgress& progress) {
  fs::create_directories(folder);
  std::list<AtomicFile> staged;
  for (const auto& [name, text] : texts) {
    fs::create_directories((folder / name).parent_path());
    staged.emplace_back(folder / name).write(text);
  }
  write_safetensors(folder / kWeightsFile, tensors, progress);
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

void export_folder(const Checkpoint& checkpoint, const fs::path& folder, const FolderOptions& options) {
  std::error_code absent;
  const bool in_place = fs::equivalent(checkpoint.folder, folder, absent);
  Tensors tensors = without_tied_copies(checkpoint);
  for (auto& [name, tensor] : tensors) {
    const Format format =
        options.format.value_or(info(tensor.format).quantised() ? Format::kF32 : tensor.format);
    if (in_place && format != tensor.format && fs::exists(folder / kWeightsFile, absent))
      fail(ErrorKind::kInvalidArgument, "exporting to {} would replace its own weights: name another folder",
           folder.string());
    tensor = convert(tensor, format);
  }
  const Texts texts = small_files(checkpoint, options);
  try {
    write_folder(folder, tensors, texts, options.progress);
  } catch (const fs::filesystem_error& error) {
    fail(ErrorKind::kIo, "cannot create {}: {}", error.path1().string(), error.code().message());
  }
  for (const std::string& name : side_files({.name = folder.string(), .folder = folder}, options.tokenizer))
    if (!texts.contains(name))
      log_info("{} was there before the export, and will be read as part of this model",
               (folder / name).string());
}

}  // namespace plancha
