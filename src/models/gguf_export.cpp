#include <algorithm>

#include "base/error.h"
#include "checkpoint/export.h"
#include "checkpoint/views.h"
#include "models/files.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

// Buffers, and the heads of BERT's pre-training, for which GGUF has no place.
bool is_left_out(std::string_view name) {
  return name.starts_with("cls.") ||
         std::ranges::any_of(std::array{".inv_freq", ".original_inv_freq", ".attn.bias", ".attn.masked_bias",
                                        ".position_ids", ".token_type_ids"},
                             [&](const char* ending) { return name.ends_with(ending); });
}

// general.file_type, by the commonest format.
int file_type(const Tensors& tensors, const std::optional<Recipe>& recipe) {
  std::vector<int64_t> weights(formats().size());
  for (const auto& [name, tensor] : tensors) weights[int(tensor.format)] += tensor.rows() * tensor.columns();
  return info(recipe ? recipe->base() : Format(std::ranges::max_element(weights) - weights.begin()))
      .gguf_file_type;
}

void write_settings(GgufExport& file) {
  file.metadata = {{"general.architecture", file.form.architecture},
                   {"general.name", std::filesystem::path(file.checkpoint.name).filename().string()},
                   {"general.quantization_version", 2}};
  for (const auto& [gguf, hugging_face, kind] : file.form.settings) {
    if (kind == kReal || (kind == kOptionalReal && file.config.has(hugging_face))) {
      file.setting(gguf) = file.config.get<float>(hugging_face);
    } else if (kind == kSize || file.config.has(hugging_face)) {
      file.setting(gguf) = file.config.get<int>(hugging_face);
      if (file.setting(gguf) <= 0) file.config.refuse(hugging_face, "must be positive");
    }
  }
}

Tensors write_tensors(GgufExport& file, const GgufOptions& options, bool table_is_head) {
  Tensors written;
  for (auto [name, tensor] : file.tensors) {
    std::string modern = name;
    if (name.ends_with(".gamma") || name.ends_with(".beta"))
      modern = name.substr(0, name.rfind('.')) + (name.ends_with(".gamma") ? ".weight" : ".bias");
    const auto renamed = name_for_gguf(file.form, modern);
    if (!renamed && is_left_out(name)) continue;
    if (!renamed)
      fail(ErrorKind::kUnsupported, "{}: GGUF has no place for tensor {}", file.checkpoint.name, name);

    const auto layout = renamed->entry->layout;
    const bool matrix =
        layout == kStack || (tensor.shape.size() == 2 && layout != kTable && layout != kWhole);
    if (renamed->entry->view) tensor = renamed->entry->view(tensor);
    if (layout == kTaps) tensor.shape = {tensor.rows(), tensor.columns()};
    if (layout == kTransposed && matrix) tensor = transpose(tensor);
    if (layout == kPlusOne) tensor = adjusted(tensor, 1);
    if (layout == kInterleaved)
      tensor = reorder_for_rope(tensor, file.setting("attention.key_length"), RopeOrder::kInterleaved);
    WeightRole role{renamed->entry->role, renamed->layer, file.setting("block_count")};
    if (role.kind == WeightRole::kEmbedding && table_is_head && !file.tensors.contains("lm_head.weight"))
      role.kind = WeightRole::kHead;
    if (const FormatInfo& stored = info(tensor.format); stored.gguf_type == kNotInGguf)
      tensor = convert(tensor, options.format && !options.recipe ? *options.format : *stored.widened);
    if (matrix && options.recipe) tensor = options.recipe->apply(tensor, role);
    Format format = options.format.value_or(tensor.format);
    if (options.recipe && info(tensor.format).quantised()) format = tensor.format;
    written.emplace(renamed->name, convert(tensor, matrix ? format : Format::kF32));  // as llama.cpp needs
  }
  if (!written.contains("token_embd.weight"))
    fail(ErrorKind::kBadFile, "{} has no embedding table", file.checkpoint.name);
  return written;
}

// All of it for us, and what llama.cpp has keys for.
void write_sampling(GgufExport& file, const Config& generation) {
  if (file.network.generates()) file.metadata[kGgufGenerationKey] = generation.dump();
  if (const auto ids = generation.get<std::vector<int>>("suppress_tokens", {}); !ids.empty())
    file.metadata[kGgufSuppressedKey] = ids;
  if (generation.get<bool>("do_sample", false)) file.metadata["general.sampling.temp"] = 1.0;
  for (const auto& [gguf, hugging_face] : kGgufSamplingKeys)
    if (generation.has(hugging_face) &&
        (generation.get<bool>("do_sample", false) || hugging_face == "repetition_penalty"))
      file.metadata[gguf] = file.typed(generation, hugging_face);
}

void write_vocabulary(GgufExport& file, const Config& generation) {
  const int64_t size = file.network.vocab_size;
  file.setting("vocab_size") = size;
  file.metadata["tokenizer.ggml.model"] = "no_vocab";
  if (!file.checkpoint.vocabulary) return;
  // llama.cpp wants a token for each row of the table, which models often pad.
  GgufVocabulary vocabulary = *file.checkpoint.vocabulary;
  if (std::ssize(vocabulary.tokens) > size)
    fail(ErrorKind::kBadFile, "{} has {} tokens, but embeds only {}", file.checkpoint.name,
         vocabulary.tokens.size(), size);
  while (std::ssize(vocabulary.tokens) < size)
    vocabulary.tokens.push_back(formatted("[PAD{}]", vocabulary.tokens.size()));
  vocabulary.types.resize(size, GgufVocabulary::Type::kUnused);
  if (!vocabulary.scores.empty()) vocabulary.scores.resize(size, -1e4F);
  for (const int id : generation.get<std::vector<int>>("eos_token_id", {}))
    for (auto* slot : {&vocabulary.eos, &vocabulary.end_of_turn, &vocabulary.end_of_message})
      if (id >= 0 && id < size && slot->value_or(id) == id) {
        *slot = id;
        break;
      }
  write_gguf_vocabulary(vocabulary, file.metadata);
}

}  // namespace

Json& GgufExport::setting(std::string_view name) {
  return metadata[formatted("{}.{}", form.architecture, name)];
}

void GgufExport::rename_tensors(std::initializer_list<KeyPair> starts) {
  for (const auto& [stored_name, tensor] : std::exchange(tensors, {})) {
    std::string name = stored_name;
    for (const auto& [from, to] : starts)
      if (name.starts_with(from)) name.replace(0, from.size(), to);
    tensors.emplace(name, tensor);
  }
}

void GgufExport::require(std::string_view key, std::initializer_list<Json> values) const {
  require(config, key, values);
}

void GgufExport::require(const Config& place, std::string_view key, std::initializer_list<Json> values,
                         std::string_view what) {
  if (const auto value = place.find(key); value && std::ranges::count(values, value->json()) == 0)
    place.refuse(key, formatted("is {:.40}, {} GGUF cannot record", value->dump(), what),
                 ErrorKind::kUnsupported);
}

Json GgufExport::typed(const Config& place, std::string_view key) {
  if (key == "truncate") return place.get<bool>(key);
  if (key == "top_k" || key == "original_max_position_embeddings") return place.get<int>(key);
  return place.get<float>(key);
}

GgufFile to_gguf(const Checkpoint& checkpoint, const GgufOptions& options) {
  // Building the model checks its config and tensors, so that no broken file is written.
  const Network network = build_network(checkpoint, {});
  const Checkpoint text = text_model(checkpoint);
  const Config& config = text.config;
  const Family& family = family_of(config);
  if (family.gguf.architecture.empty())
    fail(ErrorKind::kUnsupported, "{} is a {} model, which can be exported only to a folder", checkpoint.name,
         config.get<std::string>("model_type"));
  const bool usual = network.decoder || family.encoder_gguf.architecture.empty();
  GgufExport file{checkpoint, network, usual ? family.gguf : family.encoder_gguf, config,
                  without_tied_copies(text)};
  write_settings(file);
  if (file.form.write) file.form.write(file);
  Tensors tensors = write_gguf_head(file);
  tensors.merge(write_tensors(file, options, family.usual_task != Task::kFeatureExtraction));
  const Config generation = generation_config(checkpoint);
  write_sampling(file, generation);
  write_vocabulary(file, generation);
  file.metadata["general.file_type"] = file_type(tensors, options.recipe);
  return {Config(std::move(file.metadata), checkpoint.name), std::move(tensors)};
}

}  // namespace plancha::models
