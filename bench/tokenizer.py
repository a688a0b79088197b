#!/usr/bin/env python3
"""Times tokenizing beside Hugging Face's tokenizers, on one thread, both through Python.

    PYTHONPATH=python bench/tokenizer.py [MODEL...]

The text is Python's own help topics, whole and then a paragraph at a time. Each figure is the median of five
alternating runs in processor time. tokenizers is given its fastest call, which works out no offsets.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
from huggingface_hub import hf_hub_download

import plancha

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
]


def seconds(*works: Callable[[], object]) -> list[float]:
    def once(work: Callable[[], object]) -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    runs = [[once(work) for work in works] for _ in range(5)]
    return [statistics.median(times) for times in zip(*runs, strict=True)]


def compare(model: str, whole: str) -> str:
    path = (
        Path(model, "tokenizer.json")
        if Path(model).is_dir()
        else Path(hf_hub_download(model, "tokenizer.json"))
    )
    ours, theirs = plancha.Tokenizer(model), tokenizers.Tokenizer.from_file(str(path))
    theirs.no_truncation()
    theirs.no_padding()
    loads = seconds(lambda: plancha.Tokenizer(path.parent), lambda: tokenizers.Tokenizer.from_file(str(path)))

    def rates(texts: list[str]) -> str:
        # Unigram's exact ties, as in a run of dashes, fall either way by how a score's last bit was read.
        expected = [sorted(each.ids) for each in theirs.encode_batch_fast(texts)]
        if [sorted(ours.encode(text)) for text in texts] != expected:
            sys.exit(f"{model}: the ids differ")
        mine, peer = seconds(
            lambda: [ours.encode(text) for text in texts],
            lambda: [each.ids for each in theirs.encode_batch_fast(texts)],
        )
        megabytes = len(whole.encode()) / 1e6
        return f"{megabytes / mine:.1f} / {megabytes / peer:.1f} ({peer / mine:.1f}x)"

    load = f"{loads[0] * 1e3:.0f} / {loads[1] * 1e3:.0f}"
    paragraphs = whole.split("\n\n")
    return f"| {model} | {rates([whole])} | {rates(paragraphs)} | {load} |"


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    print(f"| Plancha / tokenizers {tokenizers.__version__} | One text, MB/s | Paragraphs, MB/s | Load, ms |")
    print("|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        print(compare(name, "\n\n".join(topics.values())), flush=True)
