// Mistral 3's tower: Pixtral, and a projector that merges cells.
#include "checkpoint/views.h"
#include "models/tower_family.h"

namespace plancha::models {
namespace {

constexpr TowerWriter::Names kPixtralNames{"attention_norm",
                                           "attention",
                                           "o_proj",
                                           "ffn_norm",
                                           "feed_forward.gate_proj",
                                           "feed_forward.up_proj",
                                           "feed_forward.down_proj"};

void write_pixtral_tower(TowerWriter& writer) {
  Blueprint whole{writer.whole, writer.vision.options, Builder("", {}, {})};  // for its settings
  whole.refuse_if(writer.whole.get<std::vector<int>>("vision_feature_layer", {-1}) != std::vector{-1},
                  "vision_feature_layer");
  writer.read_sizes();
  writer.set_cell(writer.whole, "spatial_merge_size", whole.size("spatial_merge_size", 2));
  writer.names = kPixtralNames;
  writer.centred = writer.bias = false;
  writer.epsilon = 1e-5F;
  writer.activation = writer.vision.activation("hidden_act", "gelu");
  writer.rotate(1e4, true);

  const Scope model = writer.root / "vision_tower", projector = writer.root / "multi_modal_projector";
  Value x = writer.norm(model, "ln_pre", writer.embed_patches(model / "patch_conv", {}, false));
  for (const Scope& layer : model.layers("transformer.layers", writer.tower.layers))
    x = writer.block(layer, x);
  x = writer.merge(projector.rms_norm("norm", x, writer.text.get<float>("rms_norm_eps", 1e-6F)),
                   Pooling::kJoin);
  // The matrix has each channel's patches together, and a cell has each patch's channels.
  const auto by_patch = [&](const Tensor& matrix) {
    return deal_runs(matrix, {writer.hidden, int64_t(writer.tower.cell) * writer.tower.cell, 0, true});
  };
  x = projector.linear({{"patch_merger.merging_layer", writer.hidden, {}, by_patch}}, x);
  const bool bias = writer.whole.get<bool>("multimodal_projector_bias", false);
  x = projector.linear({{"linear_1", writer.decoder.hidden_size}}, x,
                       {.bias = bias, .activation = whole.activation("projector_hidden_act", "gelu")});
  writer.tower.results = {projector.linear({{"linear_2", writer.decoder.hidden_size}}, x, {.bias = bias})};
}

void read_pixtral_tower(MmprojImport& file) {
  file.vision["hidden_act"] = file.metadata.get<bool>("clip.use_silu", false) ? "silu" : "gelu";
  file.whole.update({{"spatial_merge_size", file.size("spatial_merge_size", 1)},
                     {"multimodal_projector_bias", file.tensors.contains("mm.1.bias")}});
  file.tensors.erase("v.token_embd.img_break");  // the decoder has that token too
  const int head_dim = file.size("embedding_length") / file.size("attention.head_count");
  for (auto& [name, tensor] : file.tensors)
    if (name.contains(".attn_q.") || name.contains(".attn_k."))
      tensor = reorder_for_rope(tensor, head_dim, RopeOrder::kHalves);
  file.name_blocks("vision_tower.transformer.layers", kPixtralNames);
  file.form.name_tensors({{"v.patch_embd", "vision_tower.patch_conv"},
                          {"v.pre_ln", "vision_tower.ln_pre"},
                          {"mm.input_norm", "multi_modal_projector.norm"},
                          {"mm.patch_merger", "multi_modal_projector.patch_merger.merging_layer"},
                          {"mm.#", "multi_modal_projector.linear_#"}});
}

}  // namespace

TowerFamily pixtral_tower() {
  return {.model_types = {"mistral3"},
          .defaults = R"({"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
              "num_attention_heads": 16, "patch_size": 16})",
          .modules = {"vision_tower.", "multi_modal_projector."},
          .write = write_pixtral_tower,
          .projector = "pixtral",
          .decoder = "",  // GGUF stores Mistral Small 3.1 as Llama
          .read = read_pixtral_tower};
}

}  // namespace plancha::models
