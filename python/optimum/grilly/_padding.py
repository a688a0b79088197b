"""Between transformers' padded batches and the library's sequences, which have no padding."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plancha import _arguments
from plancha._native import Floats

_MASKED = -1e4  # the mildest additive mask in common use


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_torch(value: Any) -> Any:
    """Arrays, alone or in a tuple, as torch's. Anything else stays."""
    if type(value) is tuple:
        return tuple(map(to_torch, value))
    return sys.modules["torch"].as_tensor(value) if isinstance(value, np.ndarray | np.generic) else value


def _read_mask(values: Any, name: str) -> NDArray[np.bool_]:
    mask = _arguments.to_numpy(values)
    if mask.ndim == 4 and mask.shape[1:3] == (1, 1):
        mask = mask[:, 0, 0]
        if mask.dtype != bool:
            if not ((mask == 0) | (mask <= _MASKED)).all():
                raise ValueError(f"an additive {name} can hold only 0, and {_MASKED:g} or less")
            mask = mask == 0
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"{name} must be 0 or 1 of shape [batch, length], or additive of [batch, 1, 1, length]"
        )
    return np.atleast_2d(mask).astype(bool)


class Padded:
    """Ids [batch, length], and which of them count. The mask may also cover `past` earlier columns."""

    def __init__(self, ids: Any, mask: Any, prefix: str = "", past: int = 0) -> None:
        if ids is None:
            raise ValueError(f"{prefix}input_ids is missing")
        self.ids = np.atleast_2d(_arguments.ids(ids, f"{prefix}input_ids", ranks=(1, 2)))
        batch, length = self.ids.shape
        if not self.ids.size:
            raise ValueError(f"{prefix}input_ids is empty: its shape is {self.ids.shape}")
        name = f"{prefix}attention_mask"
        kept = np.ones((batch, length), bool) if mask is None else _read_mask(mask, name)
        if kept.shape not in ((batch, length), (batch, past + length)):
            raise ValueError(f"{name} has shape {kept.shape}, where {(batch, past + length)} is due")
        self.kept = kept[:, -length:]
        if not self.kept.any(1).all():
            raise ValueError(f"{name} leaves row {self.kept.any(1).argmin()} empty")

    def like_ids(self, values: Any, name: str) -> NDArray[np.int32]:
        """Integers that go with the ids; one row may stand for all."""
        array = np.atleast_2d(_arguments.ids(values, name, ranks=(1, 2)))
        if array.shape not in (self.ids.shape, (1, self.ids.shape[1])):
            raise ValueError(f"{name} has shape {array.shape}, where {self.ids.shape} is due")
        return np.broadcast_to(array, self.ids.shape)

    def rows(self, array: NDArray[np.int32] | None = None) -> list[list[int]]:
        """The ids, or an array like them, without padding."""
        return [
            row[kept].tolist()
            for row, kept in zip(self.ids if array is None else array, self.kept, strict=True)
        ]

    def pad(self, matrices: Sequence[Floats]) -> Floats:
        """[batch, length, width], zero at padding, from a row a token of each sequence."""
        padded = np.zeros((*self.ids.shape, matrices[0].shape[1]), np.float32)
        for row, kept, matrix in zip(padded, self.kept, matrices, strict=True):
            row[kept] = matrix
        return padded
