"""GrillyConfig. The mapping to and from Hugging Face's keys is the library's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from plancha import _arguments, _native

from .version import __version__

_FILE = "grilly_config.json"
_OUTSIDE_ARCHITECTURE = ("model_type", "backend", "optimum_grilly_version", "extra")


def _convert(function: str, config: Mapping[str, Any]) -> Any:
    return _native.Result(function, _arguments.to_json(config)).json()


@dataclass
class GrillyConfig:
    """Hugging Face keys that have no field are in `extra`, and can be read as attributes too."""

    model_type: str = "llama"
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    intermediate_size: int = 11008
    vocab_size: int = 32000
    max_position_embeddings: int = 4096
    norm_eps: float = 1e-5
    norm_type: str = "rmsnorm"
    activation: str = "silu"
    has_bias: bool = False
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = False
    backend: str = field(default="vulkan", repr=False)
    optimum_grilly_version: str = field(default=__version__, repr=False)
    extra: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> GrillyConfig:
        """From flat fields, or from what to_dict gives."""
        flat = dict(values)
        flat.pop("layer_map", None)
        flat |= flat.pop("architecture", {})
        extra = flat.pop("extra", {})
        known = {each.name: flat.pop(each.name) for each in fields(cls) if each.name in flat}
        return cls(**known, extra=extra | flat)

    @classmethod
    def from_hf_config(cls, hf_dict: Mapping[str, Any]) -> GrillyConfig:
        return cls.from_dict(_convert("to_grilly_config", hf_dict))

    @classmethod
    def load(cls, directory: _arguments.Name) -> GrillyConfig:
        return cls.from_dict(json.loads(Path(directory, _FILE).read_bytes()))

    def _nested(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        nested = {name: values.pop(name) for name in _OUTSIDE_ARCHITECTURE}
        return nested | {"architecture": values | {"num_key_value_heads": self.effective_kv_heads}}

    def to_dict(self) -> dict[str, Any]:
        return self._nested() | {"layer_map": self.get_layer_map()}

    def to_hf_config(self) -> dict[str, Any]:
        return dict(_convert("from_grilly_config", self._nested()))

    def save(self, directory: _arguments.Name) -> Path:
        """Writes grilly_config.json, whole or not at all, and returns its path."""
        path = Path(directory, _FILE)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{_FILE}.partial")
        partial.write_text(json.dumps(self.to_dict(), indent=2))
        return partial.replace(path)

    @property
    def effective_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def get_layer_map(self) -> list[dict[str, Any]]:
        return list(_convert("grilly_layers", self._nested()))

    def __getattr__(self, name: str) -> Any:
        extra = vars(self).get("extra", {})
        if name not in extra:
            raise AttributeError(name)
        if name == "id2label":  # JSON's keys are strings, transformers' are numbers
            return {int(index): label for index, label in extra[name].items()}
        return extra[name]
