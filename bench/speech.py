#!/usr/bin/env python3
"""Times Whisper through Python, from samples to text, on random weights of whisper-large-v3-turbo's shape.

    PYTHONPATH=python bench/speech.py FOLDER [--device D]... [--windows N]...

FOLDER gets the model, unless it has it. The model says 100 tokens in five segments whatever it hears, so the
timestamp rules and the checks for fallback all run. It needs numpy and a build. Figures are medians by the
wall clock, after a warm-up.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np

import plancha

WIDTH, HEADS, BANDS, ENCODER_LAYERS, DECODER_LAYERS = 1280, 20, 128, 32, 4
END, FIRST_TIME, VOCABULARY = 50257, 50365, 51866
SPECIAL = {"endoftext": END, "startoftranscript": 50258, "en": 50259, "translate": 50359}
SPECIAL |= {"transcribe": 50360, "startofprev": 50362, "notimestamps": FIRST_TIME - 1}
# The tokens that are due at some places of the reply: a pair of timestamps every 6 s, and the end.
DUE = {FIRST_TIME + 300 * part: (20 * part - 1, 20 * part) for part in range(1, 5)}
DUE |= {FIRST_TIME + 1450: (98,), END: (99,)}


def weights() -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    pool = generator.standard_normal(1 << 24, np.float32)
    small = (pool * 0.02).astype(np.float16)
    tensors: dict[str, np.ndarray] = {}

    def add(name: str, *shape: int, bias: bool = True) -> None:
        size = int(np.prod(shape))
        values = np.ones(size, np.float16) if len(shape) == 1 else small[generator.integers(1 << 22) :][:size]
        tensors[f"model.{name}.weight"] = values.reshape(shape)
        if bias:
            tensors[f"model.{name}.bias"] = np.zeros(shape[0], np.float16)

    add("encoder.conv1", WIDTH, BANDS, 3)
    add("encoder.conv2", WIDTH, WIDTH, 3)
    add("encoder.embed_positions", 1500, WIDTH, bias=False)
    for stack, count in (("encoder", ENCODER_LAYERS), ("decoder", DECODER_LAYERS)):
        add(f"{stack}.layer_norm", WIDTH)
        for layer in (f"{stack}.layers.{index}" for index in range(count)):
            for attention in ("self_attn", "encoder_attn")[: 1 + (stack == "decoder")]:
                add(f"{layer}.{attention}_layer_norm", WIDTH)
                for part in ("q", "k", "v", "out"):
                    add(f"{layer}.{attention}.{part}_proj", WIDTH, WIDTH, bias=part != "k")
            add(f"{layer}.final_layer_norm", WIDTH)
            add(f"{layer}.fc1", 4 * WIDTH, WIDTH)
            add(f"{layer}.fc2", WIDTH, 4 * WIDTH)

    # A position raises one of the first elements of the state, which only the token that is due reads.
    places = pool[: 448 * WIDTH].reshape(448, WIDTH).astype(np.float16) * 4
    head = np.resize((pool[:-1] * 0.5).astype(np.float16), (VOCABULARY, WIDTH))
    tensors["model.decoder.embed_tokens.weight"] = head.copy()
    head[END:] = head[:, : len(DUE)] = 0
    for element, (token, due) in enumerate(DUE.items()):
        head[token, element] = 10
        places[[2 + place for place in due], element] = 100
    return tensors | {"model.decoder.embed_positions.weight": places, "proj_out.weight": head}


def write_safetensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    """Of float16 arrays."""
    header, end = {}, 0
    for name, values in tensors.items():
        header[name] = {
            "dtype": "F16",
            "shape": values.shape,
            "data_offsets": [end, end := end + values.nbytes],
        }
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(values.data for values in tensors.values())


def write_model(folder: Path) -> None:
    config = {"model_type": "whisper", "d_model": WIDTH, "num_mel_bins": BANDS, "vocab_size": VOCABULARY}
    config["tie_word_embeddings"] = False
    for stack, layers in (("encoder", ENCODER_LAYERS), ("decoder", DECODER_LAYERS)):
        config |= {
            f"{stack}_layers": layers,
            f"{stack}_attention_heads": HEADS,
            f"{stack}_ffn_dim": 4 * WIDTH,
        }
    names = {token: f"<|{name}|>" for name, token in SPECIAL.items()}
    vocabulary = {names.get(token, f"Ġw{token}"): token for token in range(FIRST_TIME)}
    tokenizer = {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "decoder": {"type": "ByteLevel"},
    }
    write_safetensors(folder / "model.safetensors", weights())
    generation = {"max_initial_timestamp_index": 50}
    for name, content in (("tokenizer", tokenizer), ("generation_config", generation), ("config", config)):
        (folder / f"{name}.json").write_text(json.dumps(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", action="append")
    parser.add_argument("--windows", type=int, action="append", help="at once; by default 1 and 32")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if not (arguments.folder / "config.json").exists():
        write_model(arguments.folder)
    sound = np.random.default_rng(0).normal(0, 0.1, 30 * 16000).astype(np.float32)
    for device in arguments.device or ["auto"]:
        with plancha.Transcriber(arguments.folder, device=device) as transcriber:
            for count in arguments.windows or [1, 32]:
                times = []
                for _ in range(1 + arguments.repeats):
                    steps, start = transcriber.info()["metrics"]["steps"], time.perf_counter()
                    transcripts = transcriber.transcribe_batch([sound] * count, language="en")
                    times.append(time.perf_counter() - start)
                tokens = {sum(len(it["tokens"]) + 2 for it in each.segments) + 1 for each in transcripts}
                assert tokens == {100}, tokens
                seconds, steps = statistics.median(times[1:]), transcriber.info()["metrics"]["steps"] - steps
                speed = f"{1e3 * seconds:.1f} ms, {30 * count / seconds:,.0f} times real time, {steps} steps"
                print(f"{device}, {count} at once: {speed}", flush=True)


if __name__ == "__main__":
    main()
