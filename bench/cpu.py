#!/usr/bin/env python3
"""Times the CPU back end beside its peers, in alternating runs, and prints medians and ratios.

bench/cpu.sh installs the peers and runs this. The part "threads" needs only numpy and a build.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import random_model

BUILD = Path(os.environ.get("PLANCHA_BUILD", Path(__file__).resolve().parents[1] / "build"))
LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", BUILD / "llama.cpp"))
FORMATS = ("q4_k_m", "q4_0", "q8_0", "bf16")
NEW_TOKENS = 32
QUOTED = (
    "The river rises in the hills above the old mill town and runs south through pasture and beech woods. "
    "For three centuries it turned the wheels that ground the valley's wheat, and barges carried the flour "
    "down to the coast. When the railway came, the barges stopped and the locks fell out of repair. Today "
    "volunteers are clearing the channel, and otters have been seen again below the second weir."
)

Rate = Callable[[], float]
Row = tuple[str, str, Rate, Rate]  # what is timed, the peer's name, our rate, the peer's
scratch = tempfile.TemporaryDirectory()
shares: list[float] = []  # of the memory's bandwidth, in the row being timed


class Shape(NamedTuple):
    """Prefill of `prompt` tokens if there is one, else decode."""

    format: str
    prompt: int = 0
    batch: int = 1
    depth: int = 0
    model: str = "llama-3.2-1b"
    avx2: bool = False

    def __str__(self) -> str:
        details = [f"{self.batch} sequences"] * (self.batch > 1) + [f"after {self.depth}"] * (self.depth > 0)
        work = f"prefill {self.prompt}" if self.prompt else "decode"
        return ", ".join([f"{self.model} {self.format}", work, *details, *["AVX2"] * self.avx2])

    @property
    def repeats(self) -> int:
        """Decode follows the memory's bandwidth, which a virtual machine's neighbours move by the second."""
        return 1 if self.prompt > 7 or self.batch > 1 or self.depth else 7

    def arguments(self, *flags: str) -> list[str]:
        """The file, prompt, new tokens, sequences and depth, under a program's flags for them."""
        new_tokens = 0 if self.prompt else NEW_TOKENS
        values = model_file(self.model, self.format), self.prompt, new_tokens, self.batch, self.depth
        return [str(word) for pair in zip(flags, values, strict=True) if pair[0] for word in pair]


SHAPES = {
    "prefill": [Shape(name, 512) for name in FORMATS],
    "decode": [Shape(name) for name in FORMATS],
    "sequences": [Shape(name, batch=8, depth=32) for name in FORMATS[:3]],
    "small": [Shape("q4_k_m", 7), *(Shape("q8_0", prompt, model="smollm2-135m") for prompt in (7, 512, 0))],
    "long": [Shape("q4_k_m", 4096), Shape("q4_k_m", depth=4096)],
    "experts": [
        Shape("q4_k_m", prompt, model=model)
        for model in ("moe-1b-a400m", "qwen3.5-35b-a3b:8")
        for prompt in (512, 0)
    ],
    "hybrid": [Shape("q4_k_m", prompt, model="qwen3.5-0.8b") for prompt in (512, 0)],
    "avx2": [Shape(name, 512, avx2=True) for name in FORMATS],
}


@functools.cache
def model_file(model: str, recipe: str) -> Path:
    path = Path(scratch.name, f"{model}-{recipe}.gguf")
    random_model.write(model, recipe, path)
    return path


def json_lines(*command: object, **environment: str) -> list[Any]:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment)
    if result.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{result.stderr}")
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def last_json(*command: object, **environment: str) -> Any:
    return json_lines(*command, **environment)[-1]


def time_plancha(shape: Shape, threads: int, most_repeats: int = 7) -> float:
    _, *arguments = shape.arguments("MODEL", "--prompt", "--new", "--batch", "--depth")
    arguments += [
        "--device=cpu",
        f"--threads={threads}",
        f"--repeats={min(shape.repeats, most_repeats)}",
        "--json",
        *["--tier=avx2"] * shape.avx2,
    ]
    result = last_json(BUILD / "bin/plancha", "bench", *arguments)
    if not shape.prompt and shape.batch == 1:
        shares.append(result["bandwidth_share"])
    return result["prefill_tokens_per_s" if shape.prompt else "decode_tokens_per_s"]


def llama_bench(shape: Shape, threads: int, *options: object) -> list[Any]:
    """It warms up as `plancha bench` does, with one untimed run."""
    arguments = [*shape.arguments("-m", "-p", "-n", "", "-d"), "-t", threads, "-fa", "on", "-o", "jsonl"]
    kernels = {"LD_LIBRARY_PATH": str(LLAMA_CPP / "avx2/bin")} if shape.avx2 else {}
    return json_lines(LLAMA_CPP / "build/bin/llama-bench", *arguments, *options, **kernels)


@functools.cache
def best_batch_size(shape: Shape, threads: int) -> int:
    if shape.prompt < 512:
        return 512
    runs = llama_bench(shape._replace(prompt=512), threads, "-ub", "64,128,256,512", "-r", 1)
    return int(max(runs, key=lambda run: run["avg_ts"])["n_ubatch"])


def time_llama_cpp(shape: Shape, threads: int) -> float:
    if shape.batch > 1:
        arguments = [*shape.arguments("-m", "", "-ntg", "", "-npp"), "-t", threads, "-fa", "on", "-c", 2048]
        arguments += [
            "-npl",
            f"{shape.batch},{shape.batch}",
            "--output-format",
            "jsonl",
        ]  # the first warms up
        return last_json(LLAMA_CPP / "build/bin/llama-batched-bench", *arguments)["speed_tg"]
    (run,) = llama_bench(shape, threads, "-ub", best_batch_size(shape, threads), "-r", shape.repeats)
    return float(statistics.median(run["samples_ts"]))


def llama_cpp_rows(part: str, threads: int) -> Iterator[Row]:
    for shape in SHAPES[part]:
        rates = (functools.partial(run, shape, threads) for run in (time_plancha, time_llama_cpp))
        yield f"{shape}, tokens/s", "llama.cpp", *rates


def rate_of(work: Callable[[], int]) -> Rate:
    """`work` returns how many things it did."""
    work()

    def rate() -> float:
        time.sleep(0.3)  # until the other engine's threads stop spinning
        start, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < 0.5:
            count += work()
        return count / seconds

    return rate


def lookup_rows(threads: int) -> Iterator[Row]:
    import plancha

    def quoting(quantize: str | None, lookup: bool) -> Rate:
        options = {"device": "cpu", "threads": threads, "quantize": quantize, "prompt_lookup": lookup}
        llm = plancha.LLM("HuggingFaceTB/SmolLM2-360M-Instruct", **options)
        prompt = f"Repeat this text exactly, changing only 'river' to 'stream':\n\n{QUOTED}"
        return rate_of(lambda: len(llm.chat(prompt, max_new_tokens=80, do_sample=False).tokens))

    for quantize in (None, "q8_0"):
        name = f"SmolLM2-360M {quantize or 'bf16'}, rewriting with prompt lookup, tokens/s"
        yield name, "plain decode", quoting(quantize, True), quoting(quantize, False)


def embedding_rows(threads: int) -> Iterator[Row]:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    import plancha

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), settings
    )

    def onnx(texts: list[np.ndarray], batch: int) -> int:
        for first in range(0, len(texts), batch):
            group = texts[first : first + batch]
            ids = np.stack([np.pad(text, (0, len(group[-1]) - len(text))) for text in group])
            mask = (ids > 0).astype(np.int64)
            session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
        return len(texts)

    def row(name: str, lengths: Any, dtype: str) -> Row:
        texts = [generator.integers(1000, 30000, length) for length in sorted(lengths)]
        ours = plancha.Embedder(
            "sentence-transformers/all-MiniLM-L6-v2", device="cpu", threads=threads, dtype=dtype
        )
        peers = [
            rate_of(functools.partial(onnx, texts, batch)) for batch in (1, 8, 32) if batch <= len(texts)
        ]
        best = max(peers, key=lambda rate: rate())
        name = f"all-MiniLM-L6 {dtype}, {name}, texts/s"
        return name, "ONNX Runtime float32", rate_of(lambda: len(ours.encode_ids(texts))), best

    generator = np.random.default_rng(0)
    lengths = generator.integers(16, 257, 128)
    yield row("16 to 256 tokens", lengths, "auto")
    yield row("16 to 256 tokens", lengths, "float32")
    yield row("one text of 16 tokens", [16], "auto")


def t5_rows(threads: int) -> Iterator[Row]:
    import ctranslate2
    import tokenizers

    import plancha

    name, folder = "google-t5/t5-small", str(Path(scratch.name, "t5"))
    ctranslate2.converters.TransformersConverter(name).convert(folder)
    prompt = "translate English to German: " + QUOTED.split(". ")[0]
    pieces = tokenizers.Tokenizer.from_pretrained(name).encode(prompt).tokens

    def row(compute_type: str, **options: str) -> Row:
        ours = plancha.LLM(name, device="cpu", threads=threads, prompt_lookup=False, **options)
        peer = ctranslate2.Translator(folder, compute_type=compute_type, intra_threads=threads)
        lengths = {"min_decoding_length": 64, "max_decoding_length": 64}
        return (
            f"t5-small {next(iter(options.values()))}, decode, tokens/s",
            f"CTranslate2 {compute_type}",
            rate_of(lambda: len(ours.generate(prompt, min_new_tokens=64, max_new_tokens=64).tokens)),
            rate_of(lambda: len(peer.translate_batch([pieces], beam_size=1, **lengths)[0].hypotheses[0])),
        )

    yield row("float32", dtype="float32")
    yield row("int8", quantize="q8_0")


def compare(row: Row, rounds: int) -> None:
    name, peer, *rates = row
    shares.clear()
    pairs = [[rate() for rate in rates] for _ in range(rounds)]
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratio = statistics.median(first / second for first, second in pairs)
    share = f" ({statistics.median(shares):.0%} of bandwidth)" if shares else ""
    print(f"| {name} | {ours:,.1f}{share} | {peer} {theirs:,.1f} | {ratio:.2f}x |", flush=True)


def print_scaling(most: int) -> None:
    shapes = [Shape("q4_k_m", 512), Shape("q4_k_m"), Shape("q4_k_m", batch=8)]
    print("| Threads |", " | ".join(map(str, shapes)), "|\n|" + "---|" * (1 + len(shapes)))
    for threads in sorted({min(2**power, most) for power in range(10)}):
        cells = []
        for shape in shapes:
            shares.clear()
            cells.append(
                f"{time_plancha(shape, threads, 3):,.1f}" + "".join(f" ({share:.0%})" for share in shares)
            )
        print(f"| {threads} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parts = {part: functools.partial(llama_cpp_rows, part) for part in SHAPES}
    parts |= {"lookup": lookup_rows, "embedding": embedding_rows, "t5": t5_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"'threads' alone, or of {', '.join(parts)}; all by default")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if given.parts == ["threads"]:
        print_scaling(given.threads)
        return
    if unknown := set(given.parts) - set(parts):
        parser.error(f"no part '{unknown.pop()}'")
    print("| Row | Plancha | Peer | Ratio |\n|---|---|---|---|")
    for part in given.parts or parts:
        for row in parts[part](given.threads):
            compare(row, given.rounds)


if __name__ == "__main__":
    main()
