// The GGUF file that holds a model's tower.
#include <algorithm>

#include "base/error.h"
#include "checkpoint/gguf.h"
#include "models/tower_family.h"

namespace plancha::models {
namespace {

const TowerFamily& projector_family(const Config& metadata) {
  // A file that has an audio tower too gives each its own key.
  const char* key =
      metadata.has("clip.vision.projector_type") ? "clip.vision.projector_type" : "clip.projector_type";
  const auto type = metadata.get<std::string>(key);
  const auto families = tower_families();
  const auto found = std::ranges::find(families, type, &TowerFamily::projector);
  if (found == families.end())
    metadata.refuse(key, formatted("'{:.60}' is not supported", type), ErrorKind::kUnsupported);
  return *found;
}

// Many published files are from a converter that gave these two each other's names.
void straighten_mlps(MmprojImport& file) {
  const auto down = file.tensors.find("v.blk.0.ffn_down.weight");
  if (down == file.tensors.end() || down->second.rows() == file.size("embedding_length")) return;
  for (int layer = 0; layer < file.size("block_count"); ++layer)
    for (const char* ending : {"weight", "bias"})
      std::swap(file.tensor(formatted("v.blk.{}.ffn_up.{}", layer, ending)),
                file.tensor(formatted("v.blk.{}.ffn_down.{}", layer, ending)));
}

Json usual_vision_config(MmprojImport& file) {
  Json vision = {{"patch_size", file.size("patch_size")},
                 {"image_size", file.size("image_size")},
                 {"hidden_size", file.size("embedding_length")}};
  if (file.tensors.contains("v.blk.0.ffn_up.weight"))
    vision.update({{"num_hidden_layers", file.size("block_count")},
                   {"num_attention_heads", file.size("attention.head_count")},
                   {"intermediate_size", file.tensor("v.blk.0.ffn_up.weight").rows()},
                   {"layer_norm_eps", file.metadata.get<float>("clip.vision.attention.layer_norm_epsilon")}});
  return vision;
}

}  // namespace

int MmprojImport::size(std::string_view name, std::optional<int> fallback) const {
  return size_in(metadata, formatted("clip.vision.{}", name), fallback);
}

Tensor& MmprojImport::tensor(std::string_view name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) metadata.refuse(formatted("tensor {}", name), "is missing");
  return found->second;
}

void MmprojImport::name_blocks(std::string_view layers, const TowerWriter::Names& names) {
  const auto inner = [&](std::string_view name) { return formatted("{}.#.{}", layers, name); };
  const auto attention = [&](std::string_view name) {
    return formatted("{}.{}", inner(names.attention), name);
  };
  form.name_tensors({{"v.blk.#.ln1", inner(names.attention_norm)},
                     {"v.blk.#.attn_qkv", attention("qkv")},
                     {"v.blk.#.attn_q", attention("q_proj")},
                     {"v.blk.#.attn_k", attention("k_proj")},
                     {"v.blk.#.attn_v", attention("v_proj")},
                     {"v.blk.#.attn_q_norm", attention("q_norm")},
                     {"v.blk.#.attn_k_norm", attention("k_norm")},
                     {"v.blk.#.attn_out", attention(names.attention_out)},
                     {"v.blk.#.ln2", inner(names.mlp_norm)},
                     {"v.blk.#.ffn_up", inner(names.up)},
                     {"v.blk.#.ffn_down", inner(names.down)}});
  if (!names.gate.empty()) form.name_tensors({{"v.blk.#.ffn_gate", inner(names.gate)}});
}

Checkpoint read_mmproj(const Checkpoint& checkpoint) {
  GgufFile stored = read_gguf(checkpoint.projector);
  const Config& metadata = stored.metadata;
  const TowerFamily& family = projector_family(metadata);
  const Config text = model_config(checkpoint.config);
  MmprojImport file{metadata, std::move(stored.tensors)};
  if (!text.get<std::string>("model_type").starts_with(family.decoder) ||
      file.size("projection_dim") != text.get<int>("hidden_size"))
    fail(ErrorKind::kInvalidArgument, "{} is the tower of another model than {}", metadata.file(),
         checkpoint.name);
  std::erase_if(file.tensors, [](const auto& it) {  // an audio tower's
    return it.first.starts_with("a.") || it.first.starts_with("mm.a.");
  });
  straighten_mlps(file);
  file.whole = {{"model_type", family.model_types.front()}};
  file.vision = usual_vision_config(file);
  file.text = text.json();
  family.read(file);

  file.whole.update({{"vision_config", file.vision}, {"text_config", file.text}});
  Checkpoint vision{.name = metadata.file(), .config = {std::move(file.whole), metadata.file()}};
  for (auto& [name, tensor] : file.tensors) {
    const auto renamed = name_from_gguf(file.form, name);
    if (!renamed)
      fail(ErrorKind::kUnsupported, "{}: tensor {} has no place in a {} tower", metadata.file(), name,
           family.projector);
    vision.tensors[renamed->name] = renamed->entry->view ? renamed->entry->view(tensor) : tensor;
  }
  return vision;
}

}  // namespace plancha::models
