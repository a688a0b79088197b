#!/usr/bin/env python3
"""Times embedding, GPT-2 and T5 through Python, on random 16-bit weights of the published shapes.

    PYTHONPATH=python bench/encoders.py [--device D] [--texts N] [ROW...]

It needs numpy and a build, and no network. Figures are medians by the wall clock, after a warm-up.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import plancha
from optimum.grilly import GrillyModelForCausalLM, GrillyModelForSeq2SeqLM
from optimum.grilly.export import save_folder

Shapes = dict[str, tuple[int, ...]]
Layout = tuple[dict[str, Any], Shapes]

NEW_TOKENS = 128
PROMPT = 16
generator = np.random.default_rng(0)


def with_biases(weights: Shapes, outputs_axis: int = 0) -> Shapes:
    shapes = {f"{name}.weight": shape for name, shape in weights.items()}
    return shapes | {f"{name}.bias": (shape[outputs_axis],) for name, shape in weights.items()}


def bert(layers: int, width: int) -> Layout:
    config = {
        "model_type": "bert",
        "architectures": ["BertModel"],
        "vocab_size": 30522,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 12,
    }
    layer: Shapes = {
        f"attention.{name}": (width, width)
        for name in ("self.query", "self.key", "self.value", "output.dense")
    }
    layer |= {"intermediate.dense": (4 * width, width), "output.dense": (width, 4 * width)}
    layer |= {"attention.output.LayerNorm": (width,), "output.LayerNorm": (width,)}
    parts = {f"encoder.layer.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    tables = {"word": 30522, "position": 512, "token_type": 2}
    shapes = with_biases(parts | {"embeddings.LayerNorm": (width,)})
    return config, shapes | {
        f"embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()
    }


def gpt2() -> Layout:
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 50257}
    config |= {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024}
    layer: Shapes = {"ln_1": (768,), "attn.c_attn": (768, 2304), "attn.c_proj": (768, 768)}
    layer |= {"ln_2": (768,), "mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768)}
    parts = {f"h.{i}.{name}": shape for i in range(12) for name, shape in layer.items()}
    return config, with_biases(parts | {"ln_f": (768,)}, -1) | {
        "wte.weight": (50257, 768),
        "wpe.weight": (1024, 768),
    }


def flan_t5() -> Layout:
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "vocab_size": 32128}
    config |= {"d_model": 768, "d_kv": 64, "d_ff": 2048, "num_layers": 12, "num_heads": 12}
    config |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0}
    attention: Shapes = dict.fromkeys("qkvo", (768, 768))
    sublayers = {"SelfAttention": attention, "EncDecAttention": attention}
    sublayers["DenseReluDense"] = {"wi_0": (2048, 768), "wi_1": (2048, 768), "wo": (768, 2048)}
    shapes: Shapes = {"shared": (32128, 768), "lm_head": (32128, 768)}
    for stack, kinds in ("encoder", ["SelfAttention", "DenseReluDense"]), ("decoder", list(sublayers)):
        shapes[f"{stack}.final_layer_norm"] = (768,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"] = (32, 12)
        for block in range(12):
            for index, kind in enumerate(kinds):
                prefix = f"{stack}.block.{block}.layer.{index}"
                shapes[f"{prefix}.layer_norm"] = (768,)
                shapes |= {f"{prefix}.{kind}.{name}": shape for name, shape in sublayers[kind].items()}
    return config, {f"{name}.weight": shape for name, shape in shapes.items()}


def write(folder: Path, layout: Layout) -> None:
    config, shapes = layout
    pool = generator.normal(0, 0.02, 1_000_003).astype(np.float16)
    weights = {
        name: np.resize(np.roll(pool, 977 * index), shape)
        if len(shape) > 1
        else pool[: shape[0]] + name.endswith("weight")
        for index, (name, shape) in enumerate(shapes.items())
    }
    save_folder(folder, weights=weights, config=config)


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def time_embedding(folder: Path, device: str, count: int) -> str:
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    embedder = plancha.Embedder(folder, device=device)
    texts = [
        generator.integers(30522, size=length, dtype=np.int32)
        for length in generator.integers(16, 257, count)
    ]
    short = [texts[0][:16]]
    rate = count / seconds(lambda: embedder.encode_ids(texts), 3)
    latency = seconds(lambda: embedder.encode_ids(short), 200)
    return f"{rate:,.0f} texts/s; one 16-token text in {1e3 * latency:.3f} ms"


def time_decoding(folder: Path, device: str, model_class: Any) -> str:
    with model_class.from_pretrained(folder, device=device, prompt_lookup=False) as model:

        def generate(count: int) -> float:
            return seconds(
                lambda: model.generate(generator.integers(30000, size=PROMPT), count, eos_token_id=[]), 5
            )

        whole = generate(1 + NEW_TOKENS)
        rate = NEW_TOKENS / (whole - generate(1))
    arguments = [
        "bench",
        str(folder),
        "--device",
        device,
        "--prompt",
        str(PROMPT),
        "--new",
        str(NEW_TOKENS),
        "--json",
    ]
    result = subprocess.run([sys.executable, "-m", "plancha", *arguments], stdout=subprocess.PIPE, check=True)
    command = json.loads(result.stdout)["decode_tokens_per_s"]
    python = f"{rate:,.0f} tokens/s ({NEW_TOKENS / whole:,.0f} with the prompt's time)"
    return f"{python}, {rate / command:.1%} of the command's {command:,.0f}"


def main() -> None:
    layouts = {"minilm": bert(6, 384), "bert-base": bert(12, 768), "gpt2": gpt2(), "flan-t5-base": flan_t5()}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(layouts)}; all by default")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--texts", type=int, default=4096, help="of 16 to 256 tokens each")
    given = parser.parse_args()
    for row in given.rows or layouts:
        with tempfile.TemporaryDirectory() as name:
            write(Path(name), layouts[row])
            if model_class := {"gpt2": GrillyModelForCausalLM, "flan-t5-base": GrillyModelForSeq2SeqLM}.get(
                row
            ):
                figures = time_decoding(Path(name), given.device, model_class)
            else:
                figures = time_embedding(Path(name), given.device, given.texts)
        print(f"{row:13} {figures}", flush=True)


if __name__ == "__main__":
    main()
