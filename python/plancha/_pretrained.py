"""How transformers and sentence-transformers load and move a model, in Plancha's terms."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _arguments, _torch
from .loading import Loaded, devices, reference

if TYPE_CHECKING:
    from typing_extensions import Self

_NARROW = ("float16", "bfloat16")
# These say how PyTorch is to load or compute, and change no result here.
_WITHOUT_EFFECT = {
    *("add_pooling_layer", "attn_implementation", "backend", "code_revision", "export", "force_download"),
    *("ignore_mismatched_sizes", "low_cpu_mem_usage", "offload_folder", "offload_state_dict"),
    *("resume_download", "trust_remote_code", "use_kernels", "use_safetensors", "weights_only"),
}
# Keys of config.json that are often given as keywords. Any other is likelier a mistyped option.
_CONFIG_KEYS = {
    *("num_labels", "id2label", "label2id", "problem_type", "max_position_embeddings", "tie_word_embeddings"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states"),
}
_RENAMED = {"use_auth_token": "token", "cache_folder": "cache_dir"}


def device_for(device: Any) -> str:
    """To PyTorch, "cuda" and a bare number mean a GPU, whatever its make."""
    name = ("cpu" if device < 0 else f"cuda:{device}") if isinstance(device, int) else str(device)
    kind, _, number = name.partition(":")
    if kind not in ("cuda", "mps", "xpu"):
        return name
    gpus = [it["id"] for it in devices() if it["kind"] in ("discrete GPU", "integrated GPU")]
    gpus = [it for it in gpus if it.startswith("cuda")] or gpus
    index = int(number or 0)
    return str(gpus[index]) if index < len(gpus) else f"cuda:{index}"


def _mapped_device(device_map: Any) -> str:
    if isinstance(device_map, Mapping):
        if len(places := set(device_map.values())) != 1:
            raise ValueError("device_map must name one device: to split a model, give device and gpu_layers")
        return device_for(places.pop())
    return "auto" if device_map in ("balanced", "balanced_low_0", "sequential") else device_for(device_map)


def _full_name(model: _arguments.Name, revision: str, gguf_file: str) -> str:
    if os.path.exists(model):
        return reference(os.path.join(model, gguf_file) if gguf_file else model)
    name, _, quant = os.fspath(model).partition(":")
    quant = gguf_file or quant
    return name + (revision and f"@{revision}") + (quant and f":{quant}")


def loading_state(model: _arguments.Name, arguments: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """A model's attributes, from loading options and from_pretrained's arguments. `dtype` is the default."""
    options = {
        _RENAMED.get(name, name): value
        for name, value in arguments.items()
        if value is not None
        and name not in _WITHOUT_EFFECT
        and not name.endswith(("dropout", "dropout_prob"))
    }
    for name in "quantization_config", "load_in_8bit", "load_in_4bit":
        if options.pop(name, None):
            raise NotImplementedError(f'{name} is not supported: give quantize="q8_0" or "q4_k_m" instead')
    gguf_file = options.pop("gguf_file", "")
    if gguf_file and (subfolder := options.pop("subfolder", "")):
        gguf_file = f"{subfolder}/{gguf_file}"
    path = _full_name(model, options.pop("revision", ""), gguf_file)
    if isinstance(options.get("token"), bool) and not options.pop("token"):
        options["token"] = ""
    if "device_map" in options:
        options.setdefault("device", _mapped_device(options.pop("device_map")))
    if not isinstance(options.get("device", ""), str):
        options["device"] = device_for(options["device"])

    older = _torch.dtype_name(options.pop("torch_dtype", dtype))
    asked = _torch.dtype_name(
        options.get("dtype", "stored" if arguments.get("torch_dtype") == "auto" else older)
    )
    options["dtype"] = "auto" if asked in _NARROW else asked

    config = options.pop("config", {})
    if isinstance(config, str | os.PathLike):
        raise TypeError("config must be a configuration, not the name of one")
    keys = config if isinstance(config, Mapping) else getattr(config, "to_hf_config", config.to_dict)()
    keys = {**keys, **{name: options.pop(name) for name in _CONFIG_KEYS & options.keys()}}
    if keys:
        options["config_overrides"] = {**keys, **options.get("config_overrides", {})}
    return {"model_path": path, "_options": options, "_dtype": asked}


class Pretrained(Loaded):
    """What programs ask of a torch.nn.Module that they only run."""

    training = False
    _dtype = "auto"  # as it was asked for

    def _start(self, state: dict[str, Any]) -> None:
        self.__setstate__(state)
        labels, asked = (
            self.info()["labels"],
            dict(self._options.get("config_overrides") or {}).get("num_labels"),
        )
        if labels and asked not in (None, len(labels)):
            raise ValueError(f"num_labels is {asked}, but the checkpoint's head has {len(labels)}")

    @property
    def device(self) -> Any:
        """Where inputs belong, which is the host. info()["device"] says where the model runs."""
        return _torch.host()

    @property
    def dtype(self) -> Any:
        """The type that was asked for, or else that of most weights. Results are float32 all the same."""
        if self._dtype in ("float32", *_NARROW):
            return _torch.dtype(self._dtype)
        stored = self.info()["formats"][0][0].upper()
        return _torch.dtype({"F16": "float16", "BF16": "bfloat16"}.get(stored, "float32"))

    def to(self, *targets: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> Self:
        """Loads the model again, if that changes its device or its precision."""
        for target in targets:
            if _torch.is_tensor(target):
                device, dtype = target.device, target.dtype
            elif "float" in _torch.dtype_name(target):
                dtype = target
            else:
                device = target
        options, name = dict(self._options), self._dtype if dtype is None else _torch.dtype_name(dtype)
        if device is not None and not self._is_on(device):
            options["device"] = device_for(device)
        if dtype is not None and not (name in _NARROW and _torch.dtype_name(self.dtype) in _NARROW):
            options["dtype"] = "auto" if name in _NARROW else name
        if options != self._options:
            moved = object.__new__(type(self))
            moved.__setstate__(self.__getstate__() | {"_options": options})
            self._options, self._open = options, moved._open
        self._dtype = name
        return self

    def _is_on(self, device: Any) -> bool:
        now = self.info()["device"].partition(" (")[0]
        any_gpu = str(device) == "cuda" or (str(device) == "cuda:0" and "device" not in self._options)
        return bool(now != "cpu" if any_gpu else now == device_for(device))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        return self.to("cuda" if device is None else device)

    def half(self) -> Self:
        return self.to(dtype="float16")

    def bfloat16(self) -> Self:
        return self.to(dtype="bfloat16")

    def float(self) -> Self:
        return self.to(dtype="float32")

    def eval(self) -> Self:
        """There is no training mode to leave."""
        return self

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise NotImplementedError("Plancha runs models, and does not train them")
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self.train(requires_grad)
