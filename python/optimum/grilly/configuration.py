"""GrillyConfig. The mapping to and from Hugging Face's keys is the library's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from plancha import _arguments, _native

from .utils import write_json
from .version import __version__

_FILE = "grilly_config.json"
_OUTSIDE_ARCHITECTURE = ("model_type", "backend", "optimum_grilly_version", "extra")
# What every transformers config has, whether or not its file says so.
_USUAL: dict[str, Any] = {
    **dict.fromkeys(("architectures", "problem_type", "_commit_hash")),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    **dict.fromkeys(("is_encoder_decoder", "output_attentions", "output_hidden_states"), False),
    **dict.fromkeys(("return_dict", "use_cache"), True),
    **dict.fromkeys(("name_or_path", "_name_or_path"), ""),
}


def _convert(function: str, config: Mapping[str, Any]) -> Any:
    return _native.Result(function, _arguments.to_json(config)).json()


@dataclass
class GrillyConfig:
    """Hugging Face keys that have no field are in `extra`, and can be read and set as attributes too."""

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
        return write_json(Path(directory, _FILE), self.to_dict())

    @property
    def effective_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def get_layer_map(self) -> list[dict[str, Any]]:
        return list(_convert("grilly_layers", self._nested()))

    def get_text_config(self, decoder: bool | None = None) -> GrillyConfig:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "extra" not in vars(self):
            raise AttributeError(name)
        if name in ("id2label", "label2id", "num_labels"):
            unnamed = {index: f"LABEL_{index}" for index in range(self.extra.get("num_labels", 2))}
            # JSON's keys are strings, transformers' are numbers.
            labels = {int(index): label for index, label in (self.extra.get("id2label") or unnamed).items()}
            indices = self.extra.get("label2id") or {label: index for index, label in labels.items()}
            return {"id2label": labels, "label2id": indices, "num_labels": len(labels)}[name]
        for keys in self.extra, self.extra.get("text_config") or {}, _USUAL:
            if name in keys:
                return keys[name]
        if name not in (renamed := self.to_hf_config()):
            raise AttributeError(name)
        return renamed[name]

    def __setattr__(self, name: str, value: Any) -> None:
        (vars(self) if name in self.__dataclass_fields__ else self.extra)[name] = value
