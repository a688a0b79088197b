"""Weights between safetensors files and numpy, and settings into JSON files."""

import ctypes
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plancha import _arguments, _native


def write_json(path: Path, values: Mapping[str, Any]) -> Path:
    """Whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(values, indent=2))
    return partial.replace(path)


def load_weights(path: _arguments.Name) -> dict[str, NDArray[Any]]:
    """The float tensors of a .safetensors file, or of all in a folder. bfloat16 comes as float32."""
    path = Path(path)
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files or not files[0].exists():
        raise FileNotFoundError(f"No .safetensors file is at {path}")
    weights = {}

    def keep(event: _native.Event) -> None:
        weight = event.weight.contents
        data = _native.view(ctypes.cast(weight.data, ctypes.POINTER(ctypes.c_uint8)), weight.bytes)
        if weight.dtype == b"bfloat16":
            array = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            array = data.view(weight.dtype.decode()).copy()
        weights[weight.name.decode()] = array.reshape(weight.shape[: weight.rank])

    for file in files:
        _native.call("read_weights", _arguments.path(file), _native.Listener(keep))
    return weights


def save_weights(weights: Mapping[str, Any], path: _arguments.Name) -> None:
    """Writes one .safetensors file, in float32."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    floats = {
        name: _arguments.to_numpy(weight).astype(np.float32, copy=False) for name, weight in weights.items()
    }
    _native.call("write_weights", _arguments.path(path), *_arguments.arrays(floats))
