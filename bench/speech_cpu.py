#!/usr/bin/env python3
"""Times whisper-small on the CPU beside faster-whisper and whisper.cpp, on a recording of English speech.

    PYTHONPATH=python bench/speech_cpu.py SPEECH.wav [--int8] [--whisper-cpp WHISPER-CLI GGML-MODEL]

faster-whisper runs if it is installed. Give whisper.cpp the model of the same precision: f16, or q8_0 with
--int8. All decode greedily, with timestamps and without the text before. Loading is not timed.
"""

import argparse
import importlib.util
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable

import plancha

Run = Callable[[], tuple[float, str]]  # gives the seconds and the text


def timed(transcribe: Callable[[], str]) -> Run:
    def run() -> tuple[float, str]:
        start = time.perf_counter()
        text = transcribe()
        return time.perf_counter() - start, text

    return run


def ours(arguments: argparse.Namespace) -> Run:
    options = {"device": "cpu", "threads": arguments.threads, "quantize": "q8_0" if arguments.int8 else ""}
    model = plancha.Transcriber(f"openai/whisper-{arguments.size}", **options)
    return timed(lambda: model.transcribe(arguments.speech, language="en").text)


def faster_whisper(arguments: argparse.Namespace) -> Run:
    from faster_whisper import WhisperModel

    precision = "int8" if arguments.int8 else "float32"
    model = WhisperModel(arguments.size, device="cpu", compute_type=precision, cpu_threads=arguments.threads)
    options = {"language": "en", "beam_size": 1, "best_of": 1, "condition_on_previous_text": False}
    return timed(lambda: "".join(it.text for it in model.transcribe(arguments.speech, **options)[0]))


def whisper_cpp(arguments: argparse.Namespace) -> Run:
    program, model = arguments.whisper_cpp
    words = [program, "-m", model, "-f", arguments.speech, "-t", str(arguments.threads)]
    words += ["-l", "en", "-bs", "1", "-bo", "1", "-mc", "0", "--no-gpu"]

    def run() -> tuple[float, str]:
        result = subprocess.run(words, capture_output=True, text=True, check=True)
        times = dict(re.findall(r"(load|total) time = +([\d.]+) ms", result.stderr))
        return (float(times["total"]) - float(times["load"])) / 1e3, re.sub(r"\[.*?\]", "", result.stdout)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech")
    parser.add_argument("--size", default="small")
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--whisper-cpp", nargs=2)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    runs = {"Plancha": ours(arguments)}
    if importlib.util.find_spec("faster_whisper"):
        runs["faster-whisper"] = faster_whisper(arguments)
    if arguments.whisper_cpp:
        runs["whisper.cpp"] = whisper_cpp(arguments)
    # By turns, so that all meet the same machine. The first round warms up.
    rounds = [{name: run() for name, run in runs.items()} for _ in range(1 + arguments.repeats)][1:]
    for name in runs:
        seconds = statistics.median(results[name][0] for results in rounds)
        print(f"{name}: {seconds:.2f} s, {len(rounds[0][name][1].split())} words")


if __name__ == "__main__":
    main()
