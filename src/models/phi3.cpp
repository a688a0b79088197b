// Phi-3 and Phi-4: Llama with fused projections, LongRoPE, and heads that may rotate in part.
#include "models/decoder.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

constexpr RopeOptions kPhi3Rope{.partial = true};

void write_phi3(Blueprint& blueprint) {
  const Network& network = blueprint.network;
  Decoder decoder(blueprint);
  decoder.set_windows(decoder.stated_window(), [](int) { return true; });
  decoder.rotate_all(kPhi3Rope);
  const int head_dim = decoder.layers.front().head_dim;
  const int64_t queries = int64_t(network.heads) * head_dim,
                keys = int64_t(decoder.layers.front().kv_heads) * head_dim;
  for (int layer = 0; layer < network.layers; ++layer)
    decoder.divide(layer, "self_attn.qkv_proj.weight", {queries + 2 * keys, network.hidden_size},
                   {{"self_attn.q_proj.weight", 0, queries},
                    {"self_attn.k_proj.weight", queries, keys},
                    {"self_attn.v_proj.weight", queries + keys, keys}});
  decoder.divide_gate_and_up("mlp.gate_up_proj.weight");
  decoder.write();
}

void read_phi3_settings(GgufImport& file) {
  Json& config = file.config;
  read_rotary_share(file);
  config["original_max_position_embeddings"] =
      file.get<int>("rope.scaling.original_context_length", config["max_position_embeddings"].get<int>());
  read_decoder_gguf(file);
  read_window(file);
}

GgufForm phi3_gguf() {
  GgufForm form = decoder_gguf("phi3", "Phi3ForCausalLM", kPlain);
  form.name_tensors({{"blk.#.attn_qkv", "model.layers.#.self_attn.qkv_proj", kValue},
                     {"blk.#.ffn_up", "model.layers.#.mlp.gate_up_proj"},
                     {"rope_factors_short", "rope_factors_short"},
                     {"rope_factors_long", "rope_factors_long"}});
  form.end_tokens = {"<|end|>"};
  form.read = read_phi3_settings;
  form.write = [](GgufExport& file) {
    write_decoder_gguf(file, kPhi3Rope);
    file.setting("attention.sliding_window") = 0;
    write_window(file);
    file.setting("rope.scaling.original_context_length") =
        file.config.get<int>("original_max_position_embeddings");
  };
  return form;
}

}  // namespace

Family phi3() {
  return {.model_types = {"phi3"},
          .write = write_phi3,
          .defaults = R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
              "rms_norm_eps": 1e-5})",
          .gguf = phi3_gguf()};
}

}  // namespace plancha::models
