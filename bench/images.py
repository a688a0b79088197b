#!/usr/bin/env python3
"""Times SigLIP base on random 16-bit weights, or a photo on its way to a chat model's first token.

    PYTHONPATH=python bench/images.py [--device D] [--images N] [--photo FILE --model MODEL]

It needs numpy and a build, and no network. Figures are medians by the wall clock, after a warm-up.
With GRILLY_DEBUG=1, the library also says how long it took to decode and to resize.
"""

import argparse
import functools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import plancha
from encoders import Layout, Shapes, generator, seconds, with_biases, write


def siglip() -> Layout:
    """The encoder of texts is cut to one layer, since it is not timed."""
    config = {"model_type": "siglip", "text_config": {"num_hidden_layers": 1, "vocab_size": 8}}
    mlp: Shapes = {"mlp.fc1": (3072, 768), "mlp.fc2": (768, 3072)}
    layer = mlp | {f"self_attn.{name}_proj": (768, 768) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (768,), "layer_norm2": (768,)}
    stacks = ["text_model.encoder.layers.0", *(f"vision_model.encoder.layers.{i}" for i in range(12))]
    parts = {f"{stack}.{name}": shape for stack in stacks for name, shape in layer.items()}
    head = mlp | {"attention.out_proj": (768, 768), "layernorm": (768,)}
    parts |= {f"vision_model.head.{name}": shape for name, shape in head.items()}
    parts |= {"text_model.final_layer_norm": (768,), "text_model.head": (768, 768)}
    parts |= {
        "vision_model.post_layernorm": (768,),
        "vision_model.embeddings.patch_embedding": (768, 3, 16, 16),
    }
    return config, with_biases(parts) | {
        "text_model.embeddings.token_embedding.weight": (8, 768),
        "text_model.embeddings.position_embedding.weight": (64, 768),
        "vision_model.embeddings.position_embedding.weight": (196, 768),
        "vision_model.head.probe": (1, 1, 768),
        "vision_model.head.attention.in_proj_weight": (2304, 768),
        "vision_model.head.attention.in_proj_bias": (2304,),
    }


def time_siglip(devices: list[str], count: int) -> None:
    images = [*generator.integers(256, size=(256, 224, 224, 3), dtype=np.uint8)] * (count // 256)
    with tempfile.TemporaryDirectory() as name:
        write(Path(name), siglip())
        Path(name, "tokenizer.json").write_text('{"model": {"type": "BPE", "vocab": {"?": 0}, "merges": []}}')
        Path(name, "preprocessor_config.json").write_text("{}")
        for device in devices:
            with plancha.Embedder(name, device=device) as embedder:
                rate = len(images) / seconds(functools.partial(embedder.encode, images), 3)
                latency = seconds(functools.partial(embedder.encode, images[0]), 20)
            print(f"siglip-base on {device}: {rate:,.0f} images/s; one in {1e3 * latency:.2f} ms", flush=True)


def time_photo(photo: Path, model: str, device: str) -> None:
    """Each run has its own salt, so that nothing is reused."""
    messages = [
        {"role": "user", "content": [{"type": "image", "image": photo}, {"type": "text", "text": "What?"}]}
    ]
    runs = []
    with plancha.LLM(model, device=device) as llm:
        for salt in "0123":
            before = llm.info()["metrics"]["tower_microseconds"]
            start = time.perf_counter()
            pieces = llm.chat(messages, stream=True, max_new_tokens=1, cache_salt=salt)
            prepared = time.perf_counter()
            tokens = next(pieces).prompt_tokens
            end = time.perf_counter()
            tower = (llm.info()["metrics"]["tower_microseconds"] - before) / 1e6
            runs.append((end - start, prepared - start, tower, end - prepared - tower))
    stages = "in all", "to read, decode and resize", "in the tower", "in the decoder"
    times = (1e3 * statistics.median(stage) for stage in zip(*runs[1:], strict=True))
    figures = ", ".join(f"{it:.0f} ms {stage}" for it, stage in zip(times, stages, strict=True))
    print(f"{photo.name} on {device}, {tokens} tokens: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", action="append", help="may be repeated")
    parser.add_argument("--images", type=int, default=2048, help="of 224 pixels square; a multiple of 256")
    parser.add_argument("--photo", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    given = parser.parse_args()
    devices = given.device or ["auto"]
    if not given.photo:
        time_siglip(devices, given.images)
        return
    for device in devices:
        time_photo(given.photo, given.model, device)


if __name__ == "__main__":
    main()
