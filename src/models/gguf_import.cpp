#include <algorithm>

#include "base/error.h"
#include "checkpoint/scaled.h"
#include "checkpoint/views.h"
#include "models/files.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

// Many files name only one of their model's end tokens.
constexpr std::array<std::string_view, 5> kEndTokens = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>",
                                                        "<|eot_id|>", "<|eom_id|>"};

// llama.cpp's samplers that have no equal here.
void check_samplers(const Config& metadata) {
  const auto refuse_if = [&](bool condition, const char* key) {
    if (condition) metadata.refuse(key, "is set, which is not supported", ErrorKind::kUnsupported);
  };
  for (const char* key : {"general.sampling.mirostat", "general.sampling.xtc_probability"})
    refuse_if(metadata.get<float>(key, 0) != 0, key);
  refuse_if(metadata.has("general.sampling.sequence"), "general.sampling.sequence");
  refuse_if(metadata.get<float>("general.sampling.penalty_repeat", 1) != 1 &&
                metadata.get<int>("general.sampling.penalty_last_n", -1) != -1,
            "general.sampling.penalty_last_n");
}

Json read_generation(const Config& metadata, const GgufVocabulary* vocabulary, const GgufForm& form) {
  if (const auto text = metadata.find<std::string>(kGgufGenerationKey)) {
    Json ours = parse_json(*text, metadata.file());
    if (!ours.is_object()) metadata.refuse(kGgufGenerationKey, "must be a JSON object");
    return ours;
  }
  check_samplers(metadata);
  Json generation = Json::object();
  if (const auto ids = metadata.find<std::vector<int>>(kGgufSuppressedKey))
    generation["suppress_tokens"] = *ids;
  for (const auto& [gguf, hugging_face] : kGgufSamplingKeys)
    if (const auto value = metadata.find(gguf)) generation[hugging_face] = value->json();
  if (generation.contains("temperature")) generation["do_sample"] = true;
  if (!vocabulary) return generation;

  std::vector<int32_t> ends;
  const auto add_end = [&](std::optional<int32_t> id) {
    if (id && std::ranges::count(ends, *id) == 0) ends.push_back(*id);
  };
  for (const auto& id : {vocabulary->eos, vocabulary->end_of_turn, vocabulary->end_of_message}) add_end(id);
  for (const std::string_view text : kEndTokens) {
    const auto id = std::ranges::find(vocabulary->tokens, text) - vocabulary->tokens.begin();
    if (id < std::ssize(vocabulary->tokens) && vocabulary->types[id] == GgufVocabulary::Type::kControl)
      add_end(id);
  }
  for (const std::string_view text : form.end_tokens)
    if (const auto found = std::ranges::find(vocabulary->tokens, text); found != vocabulary->tokens.end())
      add_end(found - vocabulary->tokens.begin());
  if (!ends.empty()) generation["eos_token_id"] = ends;
  if (vocabulary->bos) generation["bos_token_id"] = *vocabulary->bos;
  if (vocabulary->padding) generation["pad_token_id"] = *vocabulary->padding;
  return generation;
}

void read_settings(GgufImport& file, const Family& family) {
  if (!file.has("token_embd.weight")) file.metadata.refuse("tensor token_embd.weight", "is missing");
  const int64_t vocabulary_size = file.tensors.at("token_embd.weight").rows();
  if (const auto& vocabulary = file.checkpoint.vocabulary;
      vocabulary && std::ssize(vocabulary->tokens) > vocabulary_size)
    file.metadata.refuse("tokenizer.ggml.tokens",
                         formatted("has more than the {} embedded", vocabulary_size));
  file.config = {{"model_type", family.model_types.front()},
                 {"architectures", {file.form.model_class}},
                 {"vocab_size", vocabulary_size},
                 {"tie_word_embeddings", !file.has("output.weight")}};
  for (const char* id : {"bos_token_id", "eos_token_id", "pad_token_id"})
    file.config[id] = file.checkpoint.generation->json().value(id, Json());
  for (const auto& [gguf, hugging_face, kind] : file.form.settings) {
    if ((kind == kOptionalSize || kind == kOptionalReal) && !file.find(gguf)) continue;
    if (kind == kReal || kind == kOptionalReal) {
      const auto value = file.get<float>(gguf);
      file.config[hugging_face] = kind == kOptionalReal && value == 0 ? Json() : Json(value);  // 0 is unset
      continue;
    }
    const auto sizes = file.get<std::vector<int>>(gguf);  // one, or one a layer
    if (sizes.empty() || sizes.front() <= 0) file.refuse(gguf, "must be positive", ErrorKind::kBadFile);
    if (std::ranges::count(sizes, sizes.front()) != std::ssize(sizes))
      file.refuse(gguf, "differs between layers");
    file.config[hugging_face] = sizes.front();
  }
}

// Any setting may change the results, so one that no code has read must be 0, as llama.cpp's unset ones are.
void refuse_other_settings(GgufImport& file) {
  if (file.metadata.has("prism.hadamard.version"))
    file.metadata.refuse("prism.hadamard.version",
                         "is set: weights that need a Hadamard transform are not supported",
                         ErrorKind::kUnsupported);
  // Converters write these whatever the family.
  file.ignore({"vocab_size", "attention.layer_norm_", "rope.scaling.finetuned", "tensor_data_layout",
               "classifier.output_labels"});
  if (file.metadata.get<int>(formatted("{}.expert_count", file.form.architecture), 0) == 0)
    file.ignore({"expert_"});
  const int heads = file.get<std::vector<int>>("attention.head_count").front();
  const int head_dim = file.get<int>("embedding_length") / std::max(heads, 1);
  const auto expect_if_unread = [&](std::string_view name, int value) {
    if (!file.asked.contains(name)) file.expect(name, value);
  };
  expect_if_unread("attention.head_count_kv", heads);
  expect_if_unread("attention.key_length", head_dim);
  expect_if_unread("attention.value_length", file.get<int>("attention.key_length", head_dim));
  const std::string prefix = formatted("{}.", file.form.architecture);
  for (const std::string& key : file.metadata.keys())
    if (key.starts_with(prefix) && !file.asked.contains(key.substr(prefix.size())) &&
        file.metadata.get(key).json() != 0)
      file.metadata.refuse(key, "is set, which is not supported", ErrorKind::kUnsupported);
}

void add_tensor(GgufImport& file, Tensor tensor) {
  const auto renamed = name_from_gguf(file.form, tensor.name);
  if (!renamed)
    fail(ErrorKind::kUnsupported, "tensor {} has no place in a {} model", tensor.name,
         file.form.architecture);
  const bool weight = tensor.name.ends_with(".weight");
  const auto layout = renamed->entry->layout;
  if (renamed->entry->view) tensor = renamed->entry->view(tensor);
  if (layout == kTaps && tensor.shape.size() == 2) {
    tensor.shape.insert(tensor.shape.begin() + 1, 1);
  } else if (layout == kTable && weight && tensor.shape.size() == 1) {
    tensor.shape.insert(tensor.shape.begin(), 1);
  } else if (layout == kTransposed && weight) {
    tensor = transpose(tensor);
  } else if (layout == kPlusOne) {
    tensor = adjusted(tensor, -1);
  } else if (layout == kInterleaved) {
    tensor = reorder_for_rope(tensor, file.config["head_dim"], RopeOrder::kHalves);
  }
  tensor.name = renamed->name;
  file.checkpoint.tensors.emplace(renamed->name, std::move(tensor));
}

}  // namespace

std::optional<Config> GgufImport::find(std::string_view name) {
  asked.emplace(name);
  return metadata.find(formatted("{}.{}", form.architecture, name));
}

void GgufImport::divide(const std::string& prefix, std::string_view whole,
                        std::initializer_list<std::pair<std::string_view, int64_t>> parts,
                        std::string_view last) {
  for (const char* ending : {"weight", "bias"}) {
    const auto stored = tensors.extract(formatted("{}{}.{}", prefix, whole, ending));
    if (!stored) continue;
    const Tensor& tensor = stored.mapped();
    int64_t first = 0;
    const auto take = [&](std::string_view part, int64_t rows) {
      Tensor slice = slice_rows(tensor, first, rows);
      slice.name = formatted("{}{}.{}", prefix, part, ending);
      if (!tensors.emplace(slice.name, slice).second)
        metadata.refuse("tensor " + slice.name, formatted("is there, and in {} too", tensor.name));
      first += rows;
    };
    for (const auto& [part, rows] : parts) take(part, rows);
    take(last, tensor.shape[0] - first);
  }
}

void GgufImport::expect(std::string_view name, const Json& value) {
  if (const auto stated = find(name); stated && stated->json() != value)
    refuse(name, formatted("is {:.40}, and is supported only as {}", stated->dump(), value.dump()));
}

void GgufImport::ignore(std::initializer_list<std::string_view> starts) {
  for (const std::string& key : metadata.keys())
    for (const std::string_view start : starts)
      if (key.starts_with(formatted("{}.{}", form.architecture, start)))
        asked.insert(key.substr(form.architecture.size() + 1));
}

void GgufImport::refuse(std::string_view name, std::string_view problem, ErrorKind kind) const {
  metadata.refuse(formatted("{}.{}", form.architecture, name), problem, kind);
}

Checkpoint from_gguf(Checkpoint stored) {
  const Config metadata = stored.config;
  const Family& family = gguf_family(metadata);
  const bool usual = metadata.get<std::string>("general.architecture") == family.gguf.architecture;
  GgufImport file{metadata, usual ? family.gguf : family.encoder_gguf,
                  with_gguf_scales(std::exchange(stored.tensors, {})), std::move(stored)};
  file.checkpoint.gguf_tensors = file.tensors;
  file.checkpoint.generation =
      Config(read_generation(metadata, file.checkpoint.vocabulary.get(), file.form), metadata.file());
  read_settings(file, family);
  if (file.form.read) file.form.read(file);
  read_gguf_head(file);
  refuse_other_settings(file);
  try {
    for (const auto& [name, tensor] : file.tensors) add_tensor(file, tensor);
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", metadata.file(), error.what());
  }
  file.checkpoint.config = Config(std::move(file.config), metadata.file());
  return std::move(file.checkpoint);
}

void check_stored(const Checkpoint& stored) {
  check_supported(stored.folder.empty() ? from_gguf(stored).config : stored.config);
}

Checkpoint read_model(const std::string& model, const OpenOptions& options) {
  Checkpoint checkpoint = open_checkpoint(model, options);
  return checkpoint.folder.empty() ? from_gguf(std::move(checkpoint)) : checkpoint;
}

}  // namespace plancha::models
