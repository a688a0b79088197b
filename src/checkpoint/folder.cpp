#include "checkpoint/folder.h"

#include <algorithm>

#include "base/error.h"

namespace plancha {
namespace {

constexpr std::array<std::string_view, 14> kTokenizerFiles = {kVocabularyFile,
                                                              "tokenizer.json",
                                                              "tokenizer_config.json",
                                                              "special_tokens_map.json",
                                                              "added_tokens.json",
                                                              "chat_template.jinja",
                                                              "chat_template.json",
                                                              "vocab.txt",
                                                              "vocab.json",
                                                              "merges.txt",
                                                              "tekken.json",
                                                              "tokenizer.model",
                                                              "spiece.model",
                                                              "sentencepiece.bpe.model"};

constexpr std::array<std::string_view, 6> kSettingsFiles = {kGenerationFile,
                                                            "modules.json",
                                                            "sentence_bert_config.json",
                                                            "config_sentence_transformers.json",
                                                            "preprocessor_config.json",
                                                            "processor_config.json"};

}  // namespace

bool stays_inside(std::string_view name) {
  const std::string parts = formatted("/{}/", name);
  return !name.starts_with('/') && parts.find("/../") == parts.npos &&
         name.find_first_of(std::string_view("\\:\0", 3)) == name.npos;
}

FileNames list_files(const std::filesystem::path& folder, int depth) {
  FileNames files;
  std::error_code ignored;
  using Walk = std::filesystem::recursive_directory_iterator;
  for (Walk entry(folder, std::filesystem::directory_options::skip_permission_denied, ignored);
       entry != Walk(); entry.increment(ignored)) {
    if (entry.depth() >= depth) entry.disable_recursion_pending();
    if (entry->is_regular_file(ignored))
      files.insert(entry->path().lexically_relative(folder).generic_string());
  }
  return files;
}

std::vector<std::filesystem::path> children_of(const std::filesystem::path& folder) {
  std::error_code unreadable;
  std::vector<std::filesystem::path> children(std::filesystem::directory_iterator(folder, unreadable), {});
  std::ranges::sort(children);
  return children;
}

std::vector<std::string> tokenizer_files(const FileNames& files) {
  std::vector<std::string> found;
  for (const std::string& name : files)
    if (std::ranges::count(kTokenizerFiles, name) > 0 ||
        (name.starts_with("additional_chat_templates/") && name.ends_with(".jinja")))
      found.push_back(name);
  return found;
}

std::vector<std::string> settings_files(const FileNames& files, const std::optional<Config>& modules) {
  std::vector<std::string> wanted(kSettingsFiles.begin(), kSettingsFiles.end());
  for (const Config& module : modules ? modules->as<std::vector<Config>>() : std::vector<Config>()) {
    const auto path = module.get<std::string>("path", "");
    if (!stays_inside(path)) module.refuse("path", "leads out of the model's folder");
    if (path.empty()) continue;
    for (const std::string_view file : {kConfigFile, kWeightsFile})
      wanted.push_back(formatted("{}/{}", path, file));
  }
  std::erase_if(wanted, [&](const std::string& name) { return !files.contains(name); });
  return wanted;
}

std::vector<std::string> side_files(const FileNames& files, const Checkpoint& folder) {
  std::vector<std::string> names = settings_files(files, folder.read_config("modules.json"));
  std::ranges::copy(tokenizer_files(files), std::back_inserter(names));
  return names;
}

FileNames shard_files(const Config& index) {
  FileNames shards;
  const Config places = index.get("weight_map");
  for (const std::string& tensor : places.keys()) {
    const auto shard = places.get<std::string>(tensor);
    if (!stays_inside(shard)) places.refuse(tensor, "leads out of the model's folder");
    shards.insert(shard);
  }
  return shards;
}

void refuse_weights(std::string_view model, const FileNames& files) {
  if (files.contains(kPickleFile) || files.contains(kPickleIndexFile))
    fail(ErrorKind::kUnsupported,
         "{} has its weights only as pytorch_model.bin: convert it with "
         "'optimum-grilly-export --model {} --output DIR', which needs PyTorch",
         model, model);
  fail(ErrorKind::kNotFound, "{} has no {}", model, kWeightsFile);
}

}  // namespace plancha
