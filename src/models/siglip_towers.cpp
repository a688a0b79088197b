// SigLIP as a tower: Gemma 3 averages its cells, and SmolVLM and Idefics3 lay their patches side by side.
#include <cmath>

#include "checkpoint/views.h"
#include "models/tower_family.h"

namespace plancha::models {
namespace {

constexpr TowerWriter::Names kSiglipTowerNames{"layer_norm1", "self_attn", "out_proj", "layer_norm2", "",
                                               "mlp.fc1",     "mlp.fc2"};

Value siglip_patches(TowerWriter& writer, const Scope& model) {
  Tower& tower = writer.tower;
  writer.read_sizes();
  writer.names = kSiglipTowerNames;
  writer.epsilon = writer.vision.epsilon("layer_norm_eps", 1e-6F);
  writer.activation = writer.vision.activation("hidden_act", "gelu_pytorch_tanh");
  tower.lookup = Tower::Lookup::kBuckets;
  tower.side = writer.vision.size("image_size") / tower.patch;
  const Value positions = model.embed(model.weight("embeddings.position_embedding.weight",
                                                   {int64_t(tower.side) * tower.side, writer.hidden}));
  Value x = writer.embed_patches(model / "embeddings.patch_embedding", positions, true);
  for (const Scope& layer : model.layers("encoder.layers", tower.layers)) x = writer.block(layer, x);
  return writer.norm(model, "post_layernorm", x);
}

void write_gemma3_tower(TowerWriter& writer) {
  constexpr std::string_view kTokens = "mm_tokens_per_image";
  writer.vision.builder.allow_unused({"vision_tower.head."});
  writer.sight = TowerWriter::Sight::kAllLayers;
  Value x = siglip_patches(writer, writer.root / "vision_tower");
  writer.set_cell(writer.whole, kTokens,
                  writer.tower.side / int(std::sqrt(size_in(writer.whole, kTokens, 256))));
  const Scope projector = writer.root / "multi_modal_projector";
  const Tensor norm = projector.tensor("mm_soft_emb_norm.weight", {writer.hidden}),
               matrix = projector.tensor("mm_input_projection_weight",
                                         {writer.hidden, writer.decoder.hidden_size});
  x = projector.rms_norm(projector.add(adjusted(norm, 1)), writer.merge(x, Pooling::kMean), writer.epsilon);
  writer.tower.results = {projector.linear({projector.add(transpose(matrix))}, x)};
}

void write_smolvlm_tower(TowerWriter& writer) {
  writer.set_cell(writer.whole, "scale_factor", size_in(writer.whole, "scale_factor", 2));
  const Value cells = writer.merge(siglip_patches(writer, writer.root / "vision_model"), Pooling::kJoin);
  writer.tower.results = {
      writer.root.linear({{"connector.modality_projection.proj", writer.decoder.hidden_size}}, cells)};
}

void name_siglip_tower(MmprojImport& file, const std::string& model) {
  file.name_blocks(model + ".encoder.layers", kSiglipTowerNames);
  file.form.name_tensors({{"v.patch_embd", model + ".embeddings.patch_embedding"},
                          {"v.position_embd", model + ".embeddings.position_embedding"},
                          {"v.post_ln", model + ".post_layernorm"}});
}

void read_gemma3_tower(MmprojImport& file) {
  const int64_t side =
      file.size("image_size") / file.size("patch_size") / file.size("projector.scale_factor", 4);
  file.whole["mm_tokens_per_image"] = side * side;
  name_siglip_tower(file, "vision_tower");
  file.form.name_tensors(
      {{"mm.input_projection.weight", "multi_modal_projector.mm_input_projection_weight", kOther, kWhole},
       {"mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm", kOther, kPlain,
        [](const Tensor& weight) { return adjusted(weight, -1); }}});
}

void read_smolvlm_tower(MmprojImport& file) {
  file.whole["scale_factor"] = file.size("projector.scale_factor");
  name_siglip_tower(file, "vision_model");
  file.form.name_tensors({{"mm.model.fc", "connector.modality_projection.proj"}});
}

}  // namespace

TowerFamily gemma3_tower() {
  return {.model_types = {"gemma3"},
          .defaults = R"({"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
              "num_attention_heads": 12, "image_size": 224, "patch_size": 16})",
          .modules = {"vision_tower.", "multi_modal_projector."},
          .other_names = {{"vision_tower.vision_model.", "vision_tower."}},
          .write = write_gemma3_tower,
          .projector = "gemma3",
          .decoder = "gemma3",
          .read = read_gemma3_tower};
}

TowerFamily smolvlm_tower() {
  return {.model_types = {"idefics3", "smolvlm"},
          .defaults = R"({"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12,
              "num_attention_heads": 16, "image_size": 224, "patch_size": 32})",
          .modules = {"vision_model.", "connector."},
          .write = write_smolvlm_tower,
          .projector = "idefics3",
          .decoder = "llama",
          .read = read_smolvlm_tower};
}

}  // namespace plancha::models
