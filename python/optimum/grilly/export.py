"""Exports a model as a self-contained folder, from Python or as `optimum-grilly-export`."""

import argparse
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plancha import _arguments, _native
from plancha.loading import download_listener

_TASKS = ("causal-lm", "feature-extraction", "sequence-classification", "auto")
_DTYPES = ("float32", "float16", "bfloat16")


def save_folder(
    folder: _arguments.Name,
    source: _arguments.Name = "",
    weights: Mapping[str, Any] | None = None,
    **options: Any,
) -> None:
    """`weights`, and a `config` among the options, stand in for those of the model named `source`."""
    names = map(_arguments.path, (source, folder))
    _native.call(
        "export", *names, _arguments.to_json(options), *_arguments.arrays(weights or {}), download_listener()
    )


def _pytorch_weights(folder: Path) -> dict[str, Any]:
    """Empty unless they are all that the folder has."""
    files = sorted(folder.glob("pytorch_model*.bin"))
    if not files or any(folder.glob("model.safetensors*")):
        return {}
    try:
        import torch
    except ImportError as error:
        raise RuntimeError(f"reading {files[0].name} needs PyTorch: pip install 'plancha[export]'") from error
    weights = {}
    for file in files:
        try:
            weights.update(torch.load(file, map_location="cpu", weights_only=True))
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise ValueError(f"{file} is damaged, or holds more than weights") from error
    return weights


def export_to_grilly(
    model_name_or_path: _arguments.Name,
    output_dir: _arguments.Name,
    task: str = "causal-lm",
    dtype: str = "float32",
    include_tokenizer: bool = True,
    overwrite: bool = False,
) -> Path:
    """Whatever the task, the folder keeps the checkpoint's head. `overwrite` replaces another model."""
    for name, value, choices in ("task", task, _TASKS), ("dtype", dtype, _DTYPES):
        if value not in choices:
            raise ValueError(f"Unknown {name} {value!r}: choose from {', '.join(choices)}")
    source = Path(
        _native.Result("pull", _arguments.path(model_name_or_path), True, download_listener()).text()
    )
    save_folder(
        output_dir,
        source,
        _pytorch_weights(source),
        dtype=dtype,
        tokenizer=include_tokenizer,
        overwrite=overwrite,
    )
    return Path(output_dir)


def main() -> None:
    parser = argparse.ArgumentParser(description="Export a model as a self-contained folder.")
    parser.add_argument("--model", required=True, help="a Hub id, a folder or a .gguf file")
    parser.add_argument("--output", required=True, help="the folder to write")
    parser.add_argument("--task", choices=_TASKS, default=_TASKS[0])
    parser.add_argument("--dtype", choices=_DTYPES, default=_DTYPES[0])
    parser.add_argument("--no-tokenizer", action="store_true", help="leave the tokenizer's files out")
    parser.add_argument("--overwrite", action="store_true", help="replace another model that is there")
    given = parser.parse_args()
    try:
        folder = export_to_grilly(
            given.model, given.output, given.task, given.dtype, not given.no_tokenizer, given.overwrite
        )
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(f"Exported to {folder}")


_cli_main = main  # as the optimum-grilly package names it

if __name__ == "__main__":
    main()
