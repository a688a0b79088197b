#!/usr/bin/env python3
"""Writes a GGUF file with a published model's shapes and random weights, for timing. Needs numpy alone."""

import argparse
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

Value = str | int | float | bool | list[str] | list[int]


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    post_gain: float = 1  # of Gemma's norms after each block, which sets the size of the residual
    value_heads: int = 0  # of Qwen3.5's recurrent layers, beside 16 key heads; all are 128 wide
    predicts: bool = False  # whether it has a prediction layer
    experts: tuple[int, int, int] | None = None  # how many, how many a token takes, and each one's width


MODELS = {
    "smollm2-135m": Model("llama", 30, 576, 1536, 9, 3, 64, 49152, True),
    "llama-3.2-1b": Model("llama", 16, 2048, 8192, 32, 8, 64, 128256, True),
    "llama-3.1-8b": Model("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    "qwen2.5-7b": Model("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, False),
    "qwen3-0.6b": Model("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "phi-4": Model("phi3", 40, 5120, 17920, 40, 10, 128, 100352, False),
    "gemma-3-12b": Model("gemma3", 48, 3840, 15360, 16, 8, 256, 262208, True),
    "gemma-3-12b-past-f16": Model("gemma3", 48, 3840, 15360, 16, 8, 256, 262208, True, 30000),
    "qwen3.5-0.8b": Model("qwen35", 24, 1024, 3584, 8, 2, 256, 248320, True, value_heads=16),
    "qwen3.5-9b": Model("qwen35", 32, 4096, 12288, 16, 4, 256, 248320, False, value_heads=32),
    "qwen3.5-27b": Model("qwen35", 64, 5120, 17408, 24, 4, 256, 248320, False, value_heads=48),
    "moe-1b-a400m": Model("qwen3moe", 24, 1024, 0, 16, 8, 64, 49152, False, experts=(32, 8, 512)),
    "qwen3-30b-a3b": Model("qwen3moe", 48, 2048, 0, 32, 4, 128, 151936, False, experts=(128, 8, 768)),
    "qwen3.5-35b-a3b": Model(
        "qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, False, value_heads=32, experts=(256, 8, 512)
    ),
    "gpt-oss-20b": Model("gpt-oss", 24, 2880, 0, 64, 8, 64, 201088, False, experts=(32, 4, 2880)),
    "gemma-4-26b-a4b": Model("gemma4", 30, 2816, 2112, 16, 8, 256, 262144, True, 0.1, experts=(128, 8, 704)),
}
MODELS |= {
    f"{name}-mtp": replace(model, predicts=True) for name, model in MODELS.items() if model.value_heads
}
SETTINGS: dict[str, dict[str, Value]] = {
    "phi3": {"attention.sliding_window": 0, "rope.dimension_count": 128},
    "gemma3": {"attention.sliding_window": 1024},
    "qwen35": {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
    },
    "gpt-oss": {"attention.sliding_window": 128},
    "gemma4": {
        **{f"attention.{part}_length": 512 for part in ("key", "value")},
        **{f"attention.{part}_length_swa": 256 for part in ("key", "value")},
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "rope.freq_base_swa": 10000.0,
        "attention.sliding_window": 1024,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
}
SETTINGS["qwen35moe"] = SETTINGS["qwen35"]
NORMS = dict.fromkeys(["gemma3", "gemma4"], ("attn", "ffn", "post_attention", "post_ffw")) | dict.fromkeys(
    ["qwen35", "qwen35moe", "gpt-oss"], ("attn", "post_attention")
)
# GGUF's type number, and a block's fields: random bytes, given bytes, or an f16 that gives weights a spread
# near 0.02.
TYPES: dict[str, tuple[int, int, list[int | bytes | float]]] = {
    "f32": (0, 1, []),
    "random f32": (0, 1, []),
    "f16": (1, 1, []),
    "bf16": (30, 1, []),
    "q4_0": (2, 32, [0.0044, 16]),
    "q5_0": (6, 32, [0.0022, 20]),
    "q8_0": (8, 32, [0.00027, 32]),
    "q4_k": (12, 256, [0.000075, 0.00056, 140]),
    "q6_k": (14, 256, [208, 0.000015]),
    "mxfp4": (39, 32, [bytes([120]), 16]),
    "nvfp4": (40, 64, [bytes([3, 4, 3, 4]), 32]),
    "iq3_s": (21, 256, [0.00015, 108]),
    "iq3_xxs": (18, 256, [0.00014, 96]),
    "iq2_s": (22, 256, [0.0004, 80]),
    "iq2_xs": (17, 256, [0.0004, 72]),
    "iq2_xxs": (16, 256, [0.0004, 64]),
    "iq1_m": (29, 256, [48, bytes.fromhex("d1726b8c3a971e15")]),
    "iq1_s": (19, 256, [0.0027, 48]),
    "tq2_0": (35, 256, [64, 0.016]),
    "tq1_0": (34, 256, [52, 0.025]),
    "q2_0": (42, 64, [0.016, 16]),
    "q1_0": (41, 128, [0.02, 16]),
}
COMPACT_RECIPES = {
    "mxfp4": 38,
    "nvfp4": 39,
    "iq3_s": 26,
    "iq3_xxs": 23,
    "iq2_s": 28,
    "iq2_xs": 20,
    "iq2_xxs": 19,
}
COMPACT_RECIPES |= {"iq1_m": 31, "iq1_s": 24, "tq2_0": 37, "tq1_0": 36, "q2_0": 41, "q1_0": 40}
RECIPES = {"f16": 1, "bf16": 32, "q4_0": 2, "q8_0": 7, "q4_k_m": 15, "q6_k": 18} | COMPACT_RECIPES
# Large embeddings keep tokens' states apart through the layers, so that routers spread them over all experts.
EXPERT_EMBEDDING_GAIN = 400


def shape_of(name: str) -> Model:
    """One of MODELS, or its first layers, as in "qwen3-30b-a3b:8"."""
    whole, _, layers = name.partition(":")
    if whole not in MODELS:
        raise ValueError(f"{whole} is not one of {', '.join(MODELS)}")
    return replace(MODELS[whole], layers=int(layers)) if layers else MODELS[whole]


def has_wide_heads(model: Model, layer: int) -> bool:
    """Gemma 4's full layers have two key heads of 512, which are their values too."""
    return model.architecture == "gemma4" and (layer % 6 == 5 or layer == model.layers - 1)


def random_blocks(kind: str, gain: float = 1, count: int = 65521) -> np.ndarray:
    """[count, bytes]. The count is prime, so that tensors which cycle through them have no equal rows."""
    random = np.random.default_rng(1)
    if kind == "f32":
        return np.ones((count, 1), np.float32).view(np.uint8)
    if not TYPES[kind][2]:
        weights = 0.02 * gain * random.standard_normal((count * 32 + 7, 1), np.float32)
        stored = weights.astype(np.float16 if kind == "f16" else np.float32).view(np.uint8)
        return stored[:, 2:].copy() if kind == "bf16" else stored
    signs = random.choice([-gain, gain], (count, 1))

    def column(field: int | bytes | float) -> np.ndarray:
        if isinstance(field, int):
            return random.integers(0, 256, (count, field), np.uint8)
        if isinstance(field, bytes):
            return np.tile(np.frombuffer(field, np.uint8), (count, 1))
        return (field * signs).astype(np.float16).view(np.uint8)

    return np.hstack([column(field) for field in TYPES[kind][2]])


def tensor_list(model: Model, recipe: str) -> list[tuple[str, str, list[int]]]:
    """Each tensor's name, type and shape, with the types that llama.cpp's recipe would choose."""
    found = []

    def matrix(name: str, rows: int, columns: int, finer: bool = False, count: int = 0) -> None:
        kind = "q6_k" if finer and recipe.startswith("q4") else recipe.replace("_k_m", "_k")
        if kind == "mxfp4" and model.experts and not count:
            kind = "q8_0"
        if columns % 256:
            kind = {"q4_k": "q5_0", "q6_k": "q8_0"}.get(kind, kind)
        found.append((f"{name}.weight", kind, [columns, rows, count] if count else [columns, rows]))

    def vector(name: str, size: int) -> None:
        found.append((name, "f32", [size]))

    def noise(name: str, *dims: int) -> None:
        found.append((name, "random f32", list(dims)))

    edge, fused = model.layers // 8, model.architecture == "phi3"
    matrix("token_embd", model.vocabulary, model.width, model.tied)

    def attention(at: str, finer: bool) -> None:
        wide = has_wide_heads(model, layer)
        head_dim, kv_heads = (512, 2) if wide else (model.head_dim, model.kv_heads)
        queries, keys = model.heads * head_dim, kv_heads * head_dim
        parts = [("attn_q", 2 * queries if model.value_heads else queries), ("attn_k", keys)]
        parts += [] if wide else [("attn_v", keys)]
        for name, rows in [("attn_qkv", queries + 2 * keys)] if fused else parts:
            matrix(at + name, rows, model.width, finer and name == "attn_v")
            if model.architecture in ("qwen2", "gpt-oss"):
                noise(f"{at}{name}.bias", rows)
            if model.architecture.startswith(("qwen3", "gemma")) and name != "attn_v":
                vector(f"{at}{name}_norm.weight", head_dim)
        matrix(at + "attn_output", model.width, queries)
        if model.architecture == "gpt-oss":
            noise(at + "attn_output.bias", model.width)
            noise(at + "attn_sinks.weight", model.heads)

    def mixture(at: str, finer: bool, count: int, width: int) -> None:
        noise(at + "ffn_gate_inp.weight", model.width, count)
        for name, rows, columns in (
            ("gate", width, model.width),
            ("up", width, model.width),
            ("down", model.width, width),
        ):
            matrix(f"{at}ffn_{name}_exps", rows, columns, finer and name == "down", count)
            if model.architecture == "gpt-oss":
                noise(f"{at}ffn_{name}_exps.bias", rows, count)
        if model.architecture == "gpt-oss":
            noise(at + "ffn_gate_inp.bias", count)
        if model.architecture == "qwen35moe":
            noise(at + "ffn_gate_inp_shexp.weight", model.width)
        if model.architecture == "gemma4":
            for name in "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2":
                vector(f"{at}{name}.weight", model.width)
            vector(at + "ffn_gate_inp.scale", model.width)
            vector(at + "ffn_down_exps.scale", count)
            vector(at + "layer_output_scale.weight", 1)

    def delta_net(at: str, finer: bool) -> None:
        values, channels = 128 * model.value_heads, 128 * (32 + model.value_heads)
        matrix(at + "attn_qkv", channels, model.width, finer)
        matrix(at + "attn_gate", values, model.width)
        matrix(at + "ssm_beta", model.value_heads, model.width)
        matrix(at + "ssm_alpha", model.value_heads, model.width)
        matrix(at + "ssm_out", model.width, values)
        found.append((at + "ssm_conv1d.weight", "f32", [4, channels]))
        vector(at + "ssm_dt.bias", model.value_heads)
        vector(at + "ssm_a", model.value_heads)
        vector(at + "ssm_norm.weight", 128)

    for layer in range(model.layers + model.predicts):
        at = f"blk.{layer}."
        finer = recipe == "q4_k_m" and (not edge <= layer < model.layers * 7 // 8 or (layer - edge) % 3 == 2)
        recurrent = model.value_heads and layer % 4 != 3 and layer < model.layers
        (delta_net if recurrent else attention)(at, finer)
        if model.feed_forward:
            ending = "_shexp" if model.architecture == "qwen35moe" else ""
            for name in ["ffn_up"] if fused else ["ffn_gate", "ffn_up"]:
                matrix(at + name + ending, model.feed_forward * (1 + fused), model.width)
            matrix(f"{at}ffn_down{ending}", model.width, model.feed_forward, finer)
        if model.experts:
            mixture(at, finer, model.experts[0], model.experts[2])
        for name in NORMS.get(model.architecture, ["attn", "ffn"]):
            vector(f"{at}{name}_norm.weight", model.width)
    if model.predicts:
        matrix(at + "nextn.eh_proj", model.width, 2 * model.width)
        for name in "enorm", "hnorm", "shared_head_norm":
            vector(f"{at}nextn.{name}.weight", model.width)
    vector("output_norm.weight", model.width)
    if model.architecture == "gemma4":
        vector("rope_freqs.weight", 256)
    if not model.tied:
        matrix("output", model.vocabulary, model.width, True)
    return found


def encode(value: Value) -> tuple[int, bytes]:
    """A metadata value's type number and bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        if isinstance(value[0], bool):
            return 9, struct.pack(f"<IQ{len(value)}?", 7, len(value), *value)
        if isinstance(value[0], int):
            return 9, struct.pack(f"<IQ{len(value)}i", 5, len(value), *value)
        return 9, struct.pack("<IQ", 8, len(value)) + b"".join(encode(it)[1] for it in value)
    number, code = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}[type(value)]
    return number, struct.pack("<" + code, value)


def write(name: str, recipe: str, path: Path, tokenizer: dict[str, Value] | None = None) -> None:
    """`tokenizer` has the tokenizer.* keys; without them the file takes token ids only."""
    model = shape_of(name)
    shape: dict[str, Value] = {
        "block_count": model.layers + model.predicts,
        "context_length": 131072,
        "embedding_length": model.width,
        "feed_forward_length": model.feed_forward,
        "vocab_size": model.vocabulary,
        "rope.freq_base": 500000.0,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_dim,
        "attention.value_length": model.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **SETTINGS.get(model.architecture, {}),
    }
    if model.value_heads:
        shape |= {"ssm.time_step_rank": model.value_heads, "ssm.inner_size": 128 * model.value_heads}
    if model.experts:
        count, chosen, width = model.experts
        shape |= {"expert_count": count, "expert_used_count": chosen, "expert_feed_forward_length": width}
        shape["feed_forward_length"] = model.feed_forward or width
    if model.architecture == "gemma4":
        wide = [has_wide_heads(model, layer) for layer in range(model.layers)]
        shape["attention.head_count_kv"] = [2 if it else model.kv_heads for it in wide]
        shape["attention.sliding_window_pattern"] = [not it for it in wide]
    if model.predicts:
        shape["nextn_predict_layers"] = 1
    metadata: dict[str, Value] = {
        "general.architecture": model.architecture,
        "general.file_type": RECIPES[recipe],
        **{f"{model.architecture}.{key}": value for key, value in shape.items()},
        **(tokenizer or {"tokenizer.ggml.model": "no_vocab"}),
    }
    tensors = tensor_list(model, recipe)
    blocks = {kind: random_blocks(kind) for kind in {kind for _, kind, _ in tensors}}
    sizes = [int(np.prod(dims)) // TYPES[kind][1] * blocks[kind].shape[1] for _, kind, dims in tensors]
    constants = {".post_": model.post_gain, ".ssm_conv1d": 0.25, ".ssm_a": -0.1}
    if model.architecture == "gemma4":  # nothing else scales its attention's scores
        constants[".attn_q_norm"] = model.head_dim**-0.5

    with path.open("wb") as file:
        file.write(struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata)))
        for key, value in metadata.items():
            number, data = encode(value)
            file.write(encode(key)[1] + struct.pack("<I", number) + data)
        offset = 0
        for (tensor, kind, dims), size in zip(tensors, sizes, strict=True):
            file.write(
                encode(tensor)[1] + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, TYPES[kind][0], offset)
            )
            offset += size + -size % 32
        for (tensor, kind, _), size in zip(tensors, sizes, strict=True):
            file.write(bytes(-file.tell() % 32))
            constant = next(
                (value for part, value in constants.items() if part in tensor and kind == "f32"), None
            )
            source = blocks[kind] if constant is None else np.full(65536, constant, np.float32).view(np.uint8)
            if tensor == "token_embd.weight" and model.experts and not model.tied:
                source = random_blocks(kind, EXPERT_EMBEDDING_GAIN)
            cycle = source.reshape(-1).data
            file.writelines(cycle[: size - done] for done in range(0, size, len(cycle)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"{', '.join(MODELS)}; NAME:N keeps N layers")
    parser.add_argument("format", choices=RECIPES)
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    write(arguments.model, arguments.format, arguments.path)


if __name__ == "__main__":
    main()
