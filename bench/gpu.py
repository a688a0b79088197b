#!/usr/bin/env python3
"""Checks and times a build on a GPU. It needs no network: it writes random models of real shapes.

    bench/gpu.py [--device D] [--llama-cpp FOLDER] [PART...]

The checks need a build with tests, and the gates pytest and transformers; the timings need numpy alone.
"""

import argparse
import contextlib
import ctypes
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import random_folder
import random_model
from server import synthetic_tokenizer

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = Path(os.environ.get("PLANCHA_BUILD", ROOT / "build")) / "bin"
NEW_TOKENS = 128


class Row(NamedTuple):
    """Prefill of `prompt` tokens if there is one, else decode."""

    model: str = "llama-3.1-8b"
    format: str = "q4_k_m"
    prompt: int = 0
    batch: int = 1
    depth: int = 0

    def __str__(self) -> str:
        work = f"prefill {self.prompt}" if self.prompt else "decode"
        details = [f"{self.batch} sequences"] * (self.batch > 1) + [f"after {self.depth}"] * (self.depth > 0)
        return ", ".join([f"{self.model} {self.format}", work, *details])


DECODE = [
    Row(),
    Row("llama-3.2-1b"),
    Row("llama-3.2-1b", "f16"),
    Row(format="f16"),
    Row("smollm2-135m", "f16"),
    Row(depth=16384),
]
BATCHED = [Row(batch=8, depth=128), Row(batch=32, depth=128), Row(prompt=512), Row(prompt=4096)]
OTHER_MODELS = [
    *(Row(name) for name in ("qwen2.5-7b", "qwen3-0.6b")),
    *(Row(format=name) for name in ("q4_0", "q6_k", "q8_0")),
]
NEIGHBOURS = [
    *(Row(prompt=tokens) for tokens in (37, 700)),
    *(Row(batch=sequences, depth=128) for sequences in (3, 20)),
    *(row._replace(prompt=prompt) for row in OTHER_MODELS for prompt in (0, 512)),
]
FAMILIES = [
    Row(name, prompt=n) for name in ("phi-4", "gemma-3-12b", "gemma-3-12b-past-f16") for n in (0, 4096)
]
HYBRIDS = [
    Row(name, **shape)
    for name in ("qwen3.5-9b", "qwen3.5-27b")
    for shape in ({}, {"batch": 32, "depth": 128}, {"prompt": 4096})
]
# A long prompt, our options that leave weights on the host, and llama.cpp's that leave the same.
PLACED = [
    (Row(prompt=2048), ["--gpu-layers=16"], ["-ngl", 16, "-ub", 2048]),
    (Row("qwen3.5-35b-a3b", prompt=4096), ["--cpu-experts=40"], ["-ncmoe", 40, "-b", 4096, "-ub", 4096]),
]
# Our tiers, and what limits llama.cpp to the same features.
TIERS = {
    "matrix": ["COOPMAT2"],
    "int8": ["COOPMAT2", "COOPMAT"],
    "portable": ["COOPMAT2", "COOPMAT", "INTEGER_DOT_PRODUCT"],
}


def output(*command: object, **environment: str) -> str:
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def gpu_mebibytes() -> int:
    return int(output("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits").split()[0])


@contextlib.contextmanager
def gpu_with(free_bytes: float) -> Iterator[None]:
    """Takes all the rest of an NVIDIA GPU's memory meanwhile."""
    cuda, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if (
        cuda.cuInit(0)
        or cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0)
        or cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        or cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(max(free.value - int(free_bytes), 1)))
    ):
        sys.exit("CUDA's driver did not take the GPU's memory")
    try:
        yield
    finally:
        cuda.cuCtxDestroy_v2(context)


class Bench:
    def __init__(self, device: str, folder: Path, llama_cpp: Path | None) -> None:
        self.device, self.folder, self.llama_cpp = device, folder, llama_cpp
        self.environment = {"PLANCHA_TEST_DEVICE": device, "PYTHONPATH": str(ROOT / "python")}

    def model(self, row: Row) -> Path:
        """The default model has a vocabulary, for the parts that send text."""
        path = self.folder / f"{row.model}-{row.format}"
        if row.format in random_folder.SCHEMES:
            if not path.exists():
                random_folder.write(row.model, row.format, path)
            return path
        path = Path(f"{path}.gguf")
        if not path.exists():
            size = random_model.MODELS[row.model].vocabulary
            random_model.write(
                row.model, row.format, path, synthetic_tokenizer(size) if row[:2] == Row()[:2] else None
            )
        return path

    def ours(self, row: Row, *options: str, **environment: str) -> float:
        shape = {
            "prompt": row.prompt or 1,
            "new": 1 if row.prompt else NEW_TOKENS,
            "batch": row.batch,
            "depth": row.depth,
        }
        arguments = [f"--{name}={value}" for name, value in shape.items()]
        command = [PROGRAMS / "plancha", "bench", self.model(row), "--json", "--device", self.device]
        result = json.loads(output(*command, *arguments, *options, **environment))
        return float(result["prefill_tokens_per_s" if row.prompt else "decode_tokens_per_s"])

    def peer(self, row: Row, *options: object, **environment: str) -> float:
        if not self.llama_cpp:
            return float("nan")
        run = functools.partial(output, **environment)
        common = ["-m", self.model(row), "-fa", 1, *(options or ["-ngl", 99, "-ub", 2048])]
        if row.batch > 1:
            shape = [
                "-npp",
                row.depth,
                "-ntg",
                NEW_TOKENS,
                "-npl",
                f"{row.batch},{row.batch}",
                "-c",
                512 * row.batch,
            ]
            lines = run(self.llama_cpp / "llama-batched-bench", *common, *shape, "--output-format", "jsonl")
            return max(
                float(json.loads(line)["speed_tg"]) for line in lines.splitlines() if line.startswith("{")
            )
        shape = ["-p", row.prompt, "-n", 0 if row.prompt else NEW_TOKENS, "-d", row.depth, "-r", 3]
        result = json.loads(run(self.llama_cpp / "llama-bench", *common, *shape, "-o", "json"))
        return float(statistics.median(result[0]["samples_ts"]))

    def compare(self, rows: list[Row]) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.model, {Row(*row[:2]) for row in rows}))
        for row in rows:
            print(f"{row}: {self.ours(row):.0f} tokens/s; llama.cpp {self.peer(row):.0f}")

    def ops(self) -> None:
        """Several processes at once, which also tries a shared GPU."""
        shards = os.cpu_count() or 1
        common = self.environment | {"PLANCHA_TEST_LARGE": "1", "GTEST_TOTAL_SHARDS": str(shards)}
        common["PLANCHA_VULKAN"] = "compile_ahead=0"  # each test uses few of its program's kernels

        def run(shard: int) -> str:
            return output(
                PROGRAMS / "test_backends", "--gtest_brief=1", **common, GTEST_SHARD_INDEX=str(shard)
            )

        with ThreadPoolExecutor(shards) as pool:
            reports = "".join(pool.map(run, range(shards))).splitlines()
        print(
            sum(int(line.split()[3]) for line in reports if line.startswith("[  PASSED")), "op tests passed"
        )

    def gates(self) -> None:
        tests = ROOT / "tests/python/test_timed_shapes.py"
        print(output(sys.executable, "-m", "pytest", "-q", tests, **self.environment).splitlines()[-1])

    def barriers(self) -> None:
        for row in DECODE:
            print(f"{row}, barriers: {self.ours(row, PLANCHA_VULKAN='overlap=0'):.0f} tokens/s")

    def tiers(self) -> None:
        for tier, features in TIERS.items():
            limits = {f"GGML_VK_DISABLE_{feature}": "1" for feature in features}
            for row in Row(), Row(prompt=512), Row(prompt=4096):
                ours = self.ours(row, "--tier", tier, PLANCHA_VULKAN="overlap=0")
                print(f"{row}, {tier}: {ours:.0f} tokens/s; llama.cpp {self.peer(row, **limits):.0f}")

    def formats(self) -> None:
        """Each model is removed in turn: together they would take 60 GB."""
        for name in "q4_k_m", *random_model.COMPACT_RECIPES, *random_folder.SCHEMES:
            row = Row(format=name)
            path = self.model(row)
            stored = sum(it.stat().st_size for it in (path.iterdir() if path.is_dir() else [path]))
            held = json.loads(output(PROGRAMS / "plancha", "inspect", path, "--json"))["weight_bytes"]
            rows = row, row._replace(batch=32, depth=128), row._replace(prompt=4096)
            decode, batched, prefill = map(self.ours, rows)
            print(
                f"{name}: {held / 1e9:.2f} GB, {held / stored:.2f} of the file;",
                f"decode {decode:.0f} tokens/s, 32 sequences {batched:.0f}, prefill 4096 {prefill:.0f}",
            )
            if row != Row():
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def start(self) -> None:
        """From the start of a process to its first token. The model file is in the page cache."""
        command = [str(PROGRAMS / "plancha"), "generate", str(self.model(Row())), "Why is the sky blue?"]
        command += ["--device", self.device, "--max-new-tokens", "200"]
        with tempfile.TemporaryDirectory() as caches:
            for state in "cold", "warm", "warm", "warm":
                began = time.perf_counter()
                streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
                with subprocess.Popen(
                    command, env=os.environ | {"XDG_CACHE_HOME": caches}, **streams
                ) as process:  # type: ignore[call-overload]
                    process.stdout.read(1)
                    print(f"first token, shader cache {state}: {time.perf_counter() - began:.2f} s")
                    process.stdout.read()

    def peaks(self, row: Row, *options: str) -> tuple[dict[str, Any], int, int]:
        """A benchmark's result, and its most MiB of an otherwise idle NVIDIA GPU and of the host."""
        command = [
            str(PROGRAMS / "plancha"),
            "bench",
            str(self.model(row)),
            "--device",
            self.device,
            "--json",
        ]
        samples = [gpu_mebibytes()]
        with tempfile.TemporaryFile() as result:
            process = subprocess.Popen(
                [*command, f"--prompt={row.prompt}", "--new=0", *options], stdout=result
            )
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                samples.append(gpu_mebibytes())
            if ended[1] != 0:
                sys.exit(f"{row} failed")
            result.seek(0)
            return json.load(result), max(samples) - samples[0], ended[2].ru_maxrss >> 10

    def memory(self) -> None:
        _, gpu, host = self.peaks(Row(prompt=4096), "--repeats=12")
        print(f"file {self.model(Row()).stat().st_size >> 20} MiB, GPU {gpu} MiB, host {host} MiB")

    def placed(self) -> None:
        """Weights in host memory, with eight threads; then with default options, on a smaller card."""
        for prefill, ours, theirs in PLACED:
            for row in prefill, prefill._replace(prompt=0):
                speed, peer = self.ours(row, *ours, "--threads=8"), self.peer(row, *theirs, "-t", 8)
                print(f"{row}, {ours[0]}: {speed:.1f} tokens/s; llama.cpp {peer:.1f}")
        row = PLACED[1][0]._replace(prompt=32767)
        for gigabytes in 8, 12:
            with gpu_with(gigabytes * 1e9):
                result, gpu, host = self.peaks(row, "--repeats=1")
            print(f"{row}, in {gigabytes} GB: {result['prefill_tokens_per_s']:.0f} tokens/s")
            print(f"  GPU {gpu} MiB, host {host} MiB; {result['device']}")

    def short_steps(self) -> None:
        """What checking a few drafted tokens costs, beside a step of one."""
        for tokens in 1, 2, 4, 8, 16:
            print(
                f"a step of {tokens} tokens: {1e3 * tokens / self.ours(Row(prompt=tokens, depth=128)):.2f} ms"
            )

    def script(self, name: str, *arguments: object) -> None:
        print(
            output(
                sys.executable, ROOT / "bench" / name, *arguments, "--device", self.device, **self.environment
            ),
            end="",
        )


PARTS: dict[str, Callable[[Bench], None]] = {
    "ops": Bench.ops,
    "gates": Bench.gates,
    "decode": lambda bench: bench.compare(DECODE),
    "batched": lambda bench: bench.compare([*BATCHED, Row("llama-3.2-1b", "f16", prompt=512)]),
    "barriers": Bench.barriers,
    "neighbours": lambda bench: bench.compare(NEIGHBOURS),
    "families": lambda bench: bench.compare(FAMILIES),
    "hybrids": lambda bench: bench.compare(HYBRIDS),
    "formats": Bench.formats,
    "tiers": Bench.tiers,
    "steps": Bench.short_steps,
    "start": Bench.start,
    "memory": Bench.memory,
    "placed": Bench.placed,
    "encoders": lambda bench: bench.script("encoders.py"),
    "server": lambda bench: bench.script("server.py", bench.model(Row()), "--plancha", PROGRAMS / "plancha"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", default="vulkan:0")
    parser.add_argument("--models", type=Path, help="a folder to keep the models in; they take 50 GB")
    parser.add_argument("--llama-cpp", type=Path, help="a folder with llama-bench and llama-batched-bench")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.device, arguments.models or Path(folder), arguments.llama_cpp)
        for part in arguments.parts or PARTS:
            began = time.perf_counter()
            PARTS[part](bench)
            print(f"-- {part} took {time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
