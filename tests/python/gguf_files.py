"""Writes tiny models as GGUF with the gguf package alone, so that our reader meets another's names."""

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType

# Where each type's f16 scales lie in a block, and a size for them that keeps weights near 0.05.
SCALES = {
    Type.Q8_0: ([0], 7e-4),
    Type.Q4_0: ([0], 1e-2),
    Type.Q4_1: ([0, 2], 6e-3),
    Type.Q5_0: ([0], 5e-3),
    Type.Q5_1: ([0, 2], 3e-3),
    Type.Q2_K: ([80, 82], 3e-3),
    Type.Q3_K: ([108], 1e-3),
    Type.Q4_K: ([0, 2], 2e-4),
    Type.Q5_K: ([0, 2], 1e-4),
    Type.Q6_K: ([208], 4e-5),
    Type.IQ4_NL: ([0], 7e-4),
    Type.IQ4_XS: ([0], 4e-5),
}
TYPES = [Type.F32, Type.F16, Type.BF16, *SCALES]


def random_weights(kind, shape, rng):
    """Any bytes are a valid block, so these cover codes and sub-scales that no quantiser would choose."""
    if kind not in SCALES:
        return gguf.quantize(rng.normal(0, 0.05, shape).astype(np.float32), kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (shape[0], shape[1] // weights, size), np.uint8)
    offsets, scale = SCALES[kind]
    for offset in offsets:
        scales = rng.normal(0, scale, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., offset : offset + 2] = scales.view(np.uint8)
    return blocks.reshape(shape[0], -1)


def interleave(rows, head_dim):
    halves = rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:])
    return halves.swapaxes(1, 2).reshape(rows.shape)


def write_settings(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(getattr(config, "max_position_embeddings", 512))
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "t5":
        writer.add_feed_forward_length(config.d_ff)
        writer.add_key_length(config.d_kv)
        writer.add_relative_attn_buckets_count(config.relative_attention_num_buckets)
        writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)
    elif config.model_type == "gpt2":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    elif config.model_type == "bert":
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_layer_norm_eps(config.layer_norm_eps)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def write(path, model, stored=None, edit=None, **writer_options):
    """`stored` maps a Hugging Face name to (type, bytes); `edit` gets the writer before the file is made."""
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type, **writer_options)
    write_settings(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind, data = (stored or {}).get(name, (None, weight.numpy()))
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            data = interleave(data, config.head_dim)
        if config.model_type == "gpt2" and ".c_" in name:
            data = data.T
        if "pooler" not in name:
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), data.copy(), raw_dtype=kind)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
