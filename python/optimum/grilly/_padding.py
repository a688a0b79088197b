"""Between transformers' padded batches and the library's sequences, which have no padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plancha import _arguments
from plancha._native import Floats

_MASKED = -1e4  # the mildest additive mask in common use
_NO_TOKEN = -1


def input_arguments(inputs: Sequence[dict[str, Any]]) -> tuple[Any, ...]:
    """For plancha_forward_with: embeddings go beside the JSON, which names them."""
    arrays, named = {}, [dict(each) for each in inputs]
    for index, each in enumerate(named):
        for key in each.keys() & {"embeddings", "decoder_embeddings"}:
            arrays[f"{key} {index}"], each[key] = each[key], f"{key} {index}"
    return _arguments.to_json(named), *_arguments.arrays(arrays)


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
    """Ids [batch, length], or embeddings in their place, and which of them count. The mask may also cover
    `past` earlier columns."""

    def __init__(self, ids: Any, mask: Any, prefix: str = "", past: int = 0, embeddings: Any = None) -> None:
        self.prefix = prefix
        self.embeddings = (
            None if embeddings is None else _arguments.to_numpy(embeddings).astype(np.float32, copy=False)
        )
        if self.embeddings is not None:
            shape = self.embeddings.shape
            ids = np.full(shape[:2], _NO_TOKEN) if ids is None else ids
            if len(shape) != 3 or tuple(np.shape(ids)) != shape[:2]:
                raise ValueError(
                    f"{prefix}inputs_embeds has shape {shape}, where [batch, length, width] is due, with the "
                    "batch and length of any ids"
                )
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

    def inputs(self) -> list[dict[str, Any]]:
        """An Input for each row."""
        inputs: list[dict[str, Any]] = [{f"{self.prefix}tokens": row} for row in self.rows()]
        if self.embeddings is not None:
            for each, rows, kept in zip(inputs, self.embeddings, self.kept, strict=True):
                each[f"{self.prefix}embeddings"] = rows[kept]
        return inputs

    def pad(self, matrices: Sequence[Floats]) -> Floats:
        """[batch, length, width], zero at padding, from a row a token of each sequence."""
        padded = np.zeros((*self.ids.shape, matrices[0].shape[1]), np.float32)
        for row, kept, matrix in zip(padded, self.kept, matrices, strict=True):
            row[kept] = matrix
        return padded
