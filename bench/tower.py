#!/usr/bin/env python3
"""Times Qwen3.5's vision tower, with random 16-bit weights of the published shape and a decoder of one layer.

    PYTHONPATH=python bench/tower.py FOLDER [--device D]... [--size WIDTHxHEIGHT]...

It writes the model to FOLDER unless it is there, and needs numpy, Pillow, safetensors and a build. "tower"
is from resized pixels to rows in the host's memory, and "first token" from a JPEG file's bytes. Figures are
medians by the wall clock, after a warm-up.
"""

import argparse
import io
import json
import statistics
import time
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

import plancha
from encoders import Shapes, with_biases

WIDTH, INNER, DEPTH, TEXT_WIDTH = 1152, 4304, 27, 4096
TOKENS = ["?", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
generator = np.random.default_rng(0)


def shapes() -> Shapes:
    block: Shapes = {"norm1": (WIDTH,), "attn.qkv": (3 * WIDTH, WIDTH), "attn.proj": (WIDTH, WIDTH)}
    block |= {"norm2": (WIDTH,), "mlp.linear_fc1": (INNER, WIDTH), "mlp.linear_fc2": (WIDTH, INNER)}
    tower: Shapes = {f"blocks.{i}.{name}": shape for i in range(DEPTH) for name, shape in block.items()}
    tower |= {"patch_embed.proj": (WIDTH, 3, 2, 16, 16), "merger.norm": (WIDTH,)}
    tower |= {"merger.linear_fc1": (4 * WIDTH, 4 * WIDTH), "merger.linear_fc2": (TEXT_WIDTH, 4 * WIDTH)}
    layer: Shapes = {
        "self_attn.q_proj": (512, TEXT_WIDTH),
        "self_attn.q_norm": (256,),
        "self_attn.k_norm": (256,),
    }
    layer |= dict.fromkeys(
        ["self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"], (256, TEXT_WIDTH)
    )
    layer |= dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], (TEXT_WIDTH, 256))
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (TEXT_WIDTH,))
    text = {f"layers.0.{name}": shape for name, shape in layer.items()}
    text |= {"embed_tokens": (len(TOKENS), TEXT_WIDTH), "norm": (TEXT_WIDTH,)}
    tower = with_biases(tower) | {"pos_embed.weight": (2304, WIDTH)}
    return {f"model.visual.{name}": shape for name, shape in tower.items()} | {
        f"model.language_model.{name}.weight": shape for name, shape in text.items()
    }


def write_model(folder: Path) -> None:
    text = {"vocab_size": len(TOKENS), "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    text |= {"intermediate_size": 256, "num_attention_heads": 1, "num_key_value_heads": 1}
    added = [{"id": i, "content": token, "special": True} for i, token in enumerate(TOKENS)][1:]
    files = {
        "config.json": {"model_type": "qwen3_5", "text_config": text, "vision_config": {}},
        "preprocessor_config.json": {"size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}},
        "tokenizer.json": {"added_tokens": added, "model": {"type": "BPE", "vocab": {"?": 0}, "merges": []}},
        "tokenizer_config.json": {
            "chat_template": "{% for part in messages[0].content %}{{ part.text or '"
            + "".join(TOKENS[1:])
            + "' }}{% endfor %}"
        },
    }
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    noise = generator.normal(0, 0.02, 1_000_003).astype(np.float16)
    weights = {name: np.resize(noise, shape) for name, shape in shapes().items()}
    for name, weight in weights.items():
        weight += "norm" in name and name.endswith("weight")
    save_file(weights, folder / "model.safetensors")


def photo(size: str) -> bytes:
    """Smooth, so that it is about as large a file as a photo is."""
    width, height = map(int, size.split("x"))
    small = Image.fromarray(generator.integers(0, 256, (height // 16, width // 16, 3), np.uint8))
    file = io.BytesIO()
    small.resize((width, height), Image.Resampling.BILINEAR).save(file, "JPEG", quality=90)
    return file.getvalue()


def measure(llm: plancha.LLM, file: bytes, salt: str) -> tuple[float, float]:
    """Milliseconds in the tower and in all. With a new salt, nothing is found in a cache."""
    before, start = llm.info()["metrics"]["tower_microseconds"], time.perf_counter()
    parts = [{"type": "image", "image": file}, {"type": "text", "text": "?"}]
    llm.chat([{"role": "user", "content": parts}], max_new_tokens=1, cache_salt=salt)
    whole = time.perf_counter() - start
    return (llm.info()["metrics"]["tower_microseconds"] - before) / 1e3, 1e3 * whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", action="append", default=[])
    parser.add_argument("--size", action="append", default=[])
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        write_model(arguments.folder)
    for device in arguments.device:
        with plancha.LLM(arguments.folder, device=device) as llm:
            for size in arguments.size or ["1024x1024", "512x512"]:
                file = photo(size)
                times = [measure(llm, file, str(run)) for run in range(1 + arguments.repeats)]
                tower, whole = map(statistics.median, zip(*times[1:], strict=True))
                print(
                    f"{device} {size}: tower {tower:.1f} ms, first token {whole:.1f} ms"
                    f" ({times[0][1]:.0f} in the warm-up)",
                    flush=True,
                )


if __name__ == "__main__":
    main()
