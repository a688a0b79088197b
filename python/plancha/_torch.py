"""PyTorch's types, for callers who have imported it. Nothing here imports it."""

import sys
from typing import Any

import numpy as np


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def first_tensor(*values: Any) -> Any:
    return next(filter(is_tensor, values), None)


def to_tensors(value: Any, like: Any = None) -> Any:
    """Arrays, alone or in a tuple, as tensors on the device of `like`. Anything else stays, as they do with
    no torch."""
    torch = sys.modules.get("torch")
    if type(value) is tuple:
        return tuple(to_tensors(each, like) for each in value)
    if torch is None or not isinstance(value, np.ndarray | np.generic):
        return value
    return torch.as_tensor(value, device=None if like is None else like.device)


def matching(value: Any, like: Any) -> Any:
    """Tensors only if `like`, which came from first_tensor, is one."""
    return value if like is None else to_tensors(value, like)


def dtype_name(dtype: Any) -> str:
    """Of torch's or numpy's type, or of a name."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)


def dtype(name: str) -> Any:
    return getattr(sys.modules.get("torch"), name, name)


def host() -> Any:
    torch = sys.modules.get("torch")
    return torch.device("cpu") if torch else "cpu"
