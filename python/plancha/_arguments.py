"""Python's values as the parameters of plancha.h, checked so that nothing is lost on the way."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_char_p, c_int64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._native import Array

Name = str | os.PathLike[str]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("tolist", "model_dump"):  # numpy's and torch's values; the openai package's messages
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"cannot pass a {type(value).__name__}")


def to_json(value: Any) -> bytes:
    return json.dumps(value, default=_plain, ensure_ascii=False, allow_nan=False).encode()


def path(name: Name) -> bytes:
    encoded = os.fsencode(name)
    if b"\0" in encoded:
        raise ValueError("a name cannot hold a NUL")
    return encoded


def listed(items: Iterable[Any], name: str) -> list[Any]:
    """Iterating would give a text's letters, a dict's keys, or a set's members in no known order."""
    if isinstance(items, str | bytes | Mapping | set | frozenset):
        raise TypeError(f"{name} must be a list, not a {type(items).__name__}")
    return list(items)


def texts(strings: Iterable[str]) -> tuple[Any, Any, int]:
    encoded = []
    for string in listed(strings, "texts"):
        if not isinstance(string, str):
            raise TypeError(f"a text must be a str, not {type(string).__name__}")
        encoded.append(string.encode())
    sizes = np.array([len(text) for text in encoded], np.uintp)
    return (c_char_p * len(encoded))(*encoded), sizes.ctypes, len(encoded)


def to_numpy(values: Any) -> NDArray[Any]:
    """From a list, or a numpy or torch array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return np.asarray(values.float() if values.is_floating_point() else values)
    return np.asarray(values)


def ids(values: Any, name: str, ranks: tuple[int, ...] = (1,)) -> NDArray[np.int32]:
    try:
        array = to_numpy(values)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths") from error
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    if array.ndim not in ranks:
        raise ValueError(f"{name} must have {ranks[-1]} dimensions, but its shape is {array.shape}")
    if array.dtype == np.int32:
        return np.ascontiguousarray(array)
    narrowed = array.astype(np.int32, order="C")
    if (wrong := array[narrowed != array]).size:
        raise ValueError(f"{name} holds {wrong[0]}, which is out of range")
    return narrowed


def sequences(rows: Sequence[Any], name: str) -> tuple[Any, Any, int]:
    joined = ids(np.concatenate(rows) if len(rows) else [], name)
    return joined.ctypes, np.array([len(row) for row in rows], np.uintp).ctypes, len(rows)


def arrays(weights: Mapping[str, Any]) -> tuple[Any, int]:
    """numpy or torch weights, in place where they can be. Integer buffers are left out."""
    described = []
    for name, weight in weights.items():
        dtype = str(getattr(weight, "dtype", "float32")).removeprefix("torch.")
        if "float" not in dtype:
            continue
        if dtype not in ("float16", "bfloat16"):
            dtype, data = "float32", to_numpy(weight).astype(np.float32, copy=False)
        elif hasattr(weight, "detach"):  # numpy has no bfloat16, so pass the bits
            data = np.asarray(weight.detach().cpu().view(sys.modules["torch"].int16))
        else:
            data = weight
        data = np.asarray(data, order="C")
        shape = (c_int64 * data.ndim)(*data.shape)
        described.append(
            (Array(name.encode(), dtype.encode(), shape, data.ndim, data.ctypes.data, data.nbytes), data)
        )
    table = (Array * len(described))(*(array for array, _ in described))
    table.owners = described  # type: ignore[attr-defined]
    return table, len(described)
