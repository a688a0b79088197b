"""Today's build keeps the last release's files, flags and C functions: see released/README.md."""

import ctypes
import json
import re
from pathlib import Path

import pytest

from conftest import BUILD

RELEASED = Path(__file__).with_name("released")


def lines(name):
    return (RELEASED / name).read_text().splitlines()


@pytest.mark.parametrize("call", list(map(json.loads, lines("results.jsonl"))), ids=lambda it: it["words"][1])
def test_an_export_gives_what_it_gave(run, call):
    action, model, *rest = call["words"]
    output = run(action, RELEASED / model, *rest, "--json", "--device", "cpu", "--dtype", "float32").stdout
    for line, then in zip(output.splitlines(), call["printed"], strict=True):
        now = json.loads(line)
        for key, value in then.items():
            assert now[key] == (pytest.approx(value, abs=1e-5) if key == "embedding" else value), key


@pytest.mark.parametrize("words", list(map(str.split, lines("options.txt"))), ids=lambda it: it[0])
def test_a_command_keeps_its_flags(run, words):
    action, *flags = words
    declarations = re.findall(r"^  (-\S+)", run(action, "--help").stdout, re.MULTILINE)
    assert set(flags) <= set(re.findall(r"-[\w-]+", " ".join(declarations)))


def test_the_library_keeps_its_functions():
    library = ctypes.CDLL(str(BUILD / "lib" / "libplancha.so"))
    assert [name for name in lines("functions.txt") if not hasattr(library, name)] == []
