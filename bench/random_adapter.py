#!/usr/bin/env python3
"""Writes random PEFT adapters of every linear layer of a Llama that random_model.py makes, for timing.

It prints the flags for `plancha bench`, which gives its sequences the adapters in turn.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from random_model import shape_of
from speech import write_safetensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as random_model.py names it")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    arguments = parser.parse_args()
    model, rank = shape_of(arguments.model), arguments.rank
    width, queries, keys = model.width, model.heads * model.head_dim, model.kv_heads * model.head_dim
    shapes = {
        f"self_attn.{name}_proj": (size, width)
        for name, size in zip("qkv", (queries, keys, keys), strict=True)
    }
    shapes |= {f"mlp.{name}_proj": (model.feed_forward, width) for name in ("gate", "up")}
    shapes |= {"self_attn.o_proj": (width, queries), "mlp.down_proj": (width, model.feed_forward)}
    generator = np.random.default_rng(0)
    pool = generator.normal(0, 0.01, 2 * rank * max(model.feed_forward, queries)).astype(np.float16)
    for index in range(arguments.count):
        tensors = {}
        for layer in range(model.layers):
            for name, (outputs, inputs) in shapes.items():
                for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                    values = pool[generator.integers(len(pool) // 2) :][: np.prod(shape)].reshape(shape)
                    tensors[f"base_model.model.model.layers.{layer}.{name}.lora_{half}.weight"] = values
        folder = arguments.folder / str(index)
        write_safetensors(folder / "adapter_model.safetensors", tensors)
        (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
        print("--lora", folder)


if __name__ == "__main__":
    main()
