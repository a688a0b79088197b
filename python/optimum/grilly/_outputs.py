"""What forward returns."""

from collections.abc import Callable
from ctypes import byref, c_float
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plancha import _native
from plancha._native import Floats

IGNORED_LABEL = -100
_OLDER_NAMES = {"cache": "past_key_values"}  # transformers takes both
OPTIONAL_OUTPUTS = (
    "loss",
    "hidden_states",
    "pooler_output",
    "past_key_values",
    "cache",
    "attentions",
    "scores",
)


class ModelOutput(dict[str, Any]):
    """Answers to key, attribute and position. As in transformers, an output not asked for is None."""

    def __getattr__(self, name: str) -> Any:
        name = _OLDER_NAMES.get(name, name)
        if name not in self and name not in OPTIONAL_OUTPUTS:
            raise AttributeError(name)
        return self.get(name)

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, str):
            return super().__getitem__(_OLDER_NAMES.get(key, key))
        return self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


@dataclass(frozen=True)
class Past:
    """past_key_values. It holds only the inputs so far: the engine's cache finds their keys and values."""

    inputs: list[dict[str, Any]]
    length: int  # in padded columns

    def get_seq_length(self) -> int:
        return self.length

    def extend(
        self, inputs: list[dict[str, Any]], prefix: str, embed: Callable[[Any], Floats]
    ) -> list[dict[str, Any]]:
        """The whole sequences, of which `inputs` has the newest tokens under keys with this prefix."""
        key, rows = f"{prefix}tokens", f"{prefix}embeddings"
        if len(inputs) != len(self.inputs):
            raise ValueError(f"past_key_values is of {len(self.inputs)} sequences, not {len(inputs)}")
        whole = []
        for old, new in zip(self.inputs, inputs, strict=True):
            past, end = len(old[key]), len(old[key]) + len(new[key])
            whole.append(old | new | {key: old[key] + new[key], "past": past})
            if rows in new:  # embeddings can stand only for leading tokens
                before = old.get(rows, new[rows][:0])
                whole[-1][rows] = np.concatenate([before, embed(old[key][len(before) :]), new[rows]])
            for name, default in ("positions", list(range(end))), ("token_types", [0] * end):
                if name in whole[-1]:
                    whole[-1][name] = old.get(name, default[:past]) + new.get(name, default[past:])
        return whole


def loss(name: str, logits: Floats, targets: NDArray[Any]) -> np.float32:
    """See plancha_loss. Cross-entropy leaves out rows whose label is -100."""
    shape = logits.shape[:-1] if name == "cross-entropy" else logits.shape
    if targets.size != np.prod(shape):
        raise ValueError(f"labels have shape {targets.shape}, where {shape} is due")
    targets = targets.reshape(shape)
    if name == "cross-entropy":
        logits, targets = logits[targets != IGNORED_LABEL], targets[targets != IGNORED_LABEL]
    logits, targets = (np.ascontiguousarray(array, np.float32) for array in (logits, targets))
    value = c_float()
    _native.call("loss", name.encode(), logits.ctypes, targets.ctypes, *logits.shape, byref(value))
    return np.float32(value.value)
