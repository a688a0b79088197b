"""Writes Python's option types and the manual's page from the built library's table of options."""

import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "python"))

from plancha import _native  # noqa: E402

TYPES = {
    "flag": "bool",
    "integer": "int",
    "number": "float",
    "text": "str",
    "texts": "str | Sequence[str]",
    "token ids": "Sequence[int]",
    "lists of token ids": "Sequence[Sequence[int]]",
    "numbers by token id": "Mapping[int, float]",
    "flag or never": 'bool | Literal["never"]',
    "JSON": "Mapping[str, Any] | str | type",
}
MODULE = '''"""Written by scripts/write_options.py from src/options/table.cpp."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class LoadOptions(TypedDict, total=False):
{load}
    n_gpu_layers: int | None  # llama.cpp's name for gpu_layers


class GenerateOptions(TypedDict, total=False):
{generate}
'''
PAGE = """# Options

Loading options say where and how a model runs, and generation options how it chooses its words. Each has one
name: a field in C++, a JSON key in C and a keyword in Python. The command spells it as a flag, and a request
to the server takes a generation option by that name or by the others given here.

To add an option, give its C++ struct a field and `src/options/table.cpp` a row. Every front then takes it,
and `scripts/write_options.py` writes Python's types and this page again.

## Loading

| Name | Flag | Takes | Meaning |
|---|---|---|---|
{load}

## Generation

What is left out comes from the model's `generation_config.json`.

| Name | Flag | Takes | Meaning |
|---|---|---|---|
{generate}
"""


def annotation(row: dict[str, Any]) -> str:
    return f"    # {row['help']}\n    {row['name']}: {TYPES[row['type']]} | None"


def table_row(row: dict[str, Any]) -> str:
    names = ", ".join(f"`{name}`" for name in [row["name"], *row["fields"]])
    flags = ", ".join(f"`{flag.lstrip('!')}`" for flag in row["flags"].split(",") if flag)
    takes = ", ".join(filter(None, [row["type"], row["limits"]]))
    return f"| {names} | {flags} | {takes} | {row['help']} |"


def files() -> dict[Path, str]:
    tables = _native.Result("options").json()
    outputs = {"python/plancha/options.py": (MODULE, annotation), "docs/options.md": (PAGE, table_row)}
    return {
        ROOT / path: form.format(**{name: "\n".join(map(line, rows)) for name, rows in tables.items()})
        for path, (form, line) in outputs.items()
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
