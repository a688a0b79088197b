#!/usr/bin/env python3
"""Writes a Llama's folder of quantised safetensors with random weights, for timing. Needs numpy alone."""

import argparse
import json
import math
import struct
from pathlib import Path

import numpy as np

import random_model

GROUP = 128
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
SCHEMES: dict[str, dict[str, object]] = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP},
    "gptq": GPTQ,
    "gptq_act": GPTQ | {"desc_act": True},
}
ITEM_BYTES = {"F8_E4M3": 1, "F16": 2, "F32": 4, "I32": 4}
# A type, a shape, and numbers that repeat to fill it.
Tensor = tuple[str, list[int], np.ndarray]


def projection(scheme: str, rows: int, columns: int, noise: np.ndarray) -> dict[str, Tensor]:
    groups = columns // GROUP
    if scheme == "fp8":  # with one bit of the exponent clear, none is a NaN
        scales = np.full(1, 2e-4, np.float32)
        return {
            "weight": ("F8_E4M3", [rows, columns], noise & 0xF7),
            "weight_scale_inv": ("F32", [rows // GROUP, groups], scales),
        }
    tensors = {"scales": ("F16", [groups, rows], np.array([0.004, -0.004, 0.003], np.float16))}
    if scheme == "awq":
        zeros = np.array([0x78, 0x87, 0x69], np.uint8)
        return tensors | {
            "qweight": ("I32", [columns, rows // 8], noise),
            "qzeros": ("I32", [groups, rows // 8], zeros),
        }
    order = np.random.default_rng(1).permutation(columns) if scheme == "gptq_act" else np.arange(columns)
    return tensors | {
        "qweight": ("I32", [columns // 8, rows], noise),
        "qzeros": ("I32", [groups, rows // 8], np.full(1, 0x77, np.uint8)),
        "g_idx": ("I32", [columns], (order // GROUP).astype(np.int32)),
    }


def write(name: str, scheme: str, folder: Path) -> None:
    model = random_model.shape_of(name)
    if model.architecture != "llama":
        raise ValueError(f"{name} is no Llama")
    noise = np.random.default_rng(1).integers(0, 256, 1048573, np.uint8)
    table = ("F16", [model.vocabulary, model.width], random_model.random_blocks("f16"))
    gains = ("F16", [model.width], np.ones(1, np.float16))
    tensors = {"model.embed_tokens.weight": table, "model.norm.weight": gains}
    if not model.tied:
        tensors["lm_head.weight"] = table
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    shapes = {
        "self_attn.q_proj": (queries, model.width),
        "self_attn.k_proj": (keys, model.width),
        "self_attn.v_proj": (keys, model.width),
        "self_attn.o_proj": (model.width, queries),
        "mlp.gate_proj": (model.feed_forward, model.width),
        "mlp.up_proj": (model.feed_forward, model.width),
        "mlp.down_proj": (model.width, model.feed_forward),
    }
    for at in (f"model.layers.{layer}." for layer in range(model.layers)):
        tensors |= {f"{at}{norm}_layernorm.weight": gains for norm in ("input", "post_attention")}
        for part, shape in shapes.items():
            tensors |= {f"{at}{part}.{key}": it for key, it in projection(scheme, *shape, noise).items()}

    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": model.layers,
        "hidden_size": model.width,
        "intermediate_size": model.feed_forward,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "vocab_size": model.vocabulary,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": model.tied,
        "quantization_config": SCHEMES[scheme],
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    sizes = [math.prod(shape) * ITEM_BYTES[kind] for kind, shape, _ in tensors.values()]
    header, end = {}, 0
    for (key, (kind, shape, _)), size in zip(tensors.items(), sizes, strict=True):
        header[key] = {"dtype": kind, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for (_, _, numbers), size in zip(tensors.values(), sizes, strict=True):
            cycle = numbers.tobytes() * -(-65536 // numbers.nbytes)
            file.writelines(cycle[: size - done] for done in range(0, size, len(cycle)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Llama of random_model.py")
    parser.add_argument("scheme", choices=SCHEMES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write(arguments.model, arguments.scheme, arguments.folder)


if __name__ == "__main__":
    main()
