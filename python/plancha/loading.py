"""What every loaded model has: its options, its description, and pickling by reference."""

from __future__ import annotations

import os
import sys
import time
from typing import TYPE_CHECKING, Any, ClassVar

from . import _arguments, _native
from .options import LoadOptions

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


def devices() -> list[dict[str, Any]]:
    """Each device's id, name, kind, driver, tiers and memory."""
    return list(_native.Result("devices").json())


def progress_bar(event: _native.Event) -> None:
    if event.kind == _native.PROGRESS and event.total > 0:
        line = f"\r{event.text.decode(errors='replace')}: {event.done / event.total:4.0%}"
        print(line, end="\n" if event.done == event.total else "", file=sys.stderr, flush=True)


def download_listener() -> _native.Listener:
    starts: dict[bytes, tuple[float, int]] = {}  # when each file was first seen, and how much it had then

    def show(event: _native.Event) -> None:
        if event.kind != _native.PROGRESS or event.total <= 0:
            return
        began, had = starts.setdefault(event.text, (time.monotonic(), event.done))
        name, share = event.text.decode(errors="replace"), event.done / event.total
        line = f"{name}: {share:4.0%} of {event.total / 1e6:,.1f} MB"
        if event.done > had:
            rate = (event.done - had) / max(time.monotonic() - began, 0.1)
            line += f", {rate / 1e6:.1f} MB/s, {(event.total - event.done) / rate:,.0f} s left"
        print(f"\r{line if share < 1 else ''}\033[K", end="", file=sys.stderr, flush=True)

    return _native.Listener(show if sys.stderr and sys.stderr.isatty() else None)


def reference(model: _arguments.Name) -> str:
    """A name for the model that holds in another working directory."""
    return os.path.abspath(model) if os.path.exists(model) else os.fspath(model)


def load_json(options: dict[str, Any]) -> bytes:
    native = dict(options)
    if (layers := native.pop("n_gpu_layers", None)) is not None:
        native["gpu_layers"] = layers
    return _arguments.to_json(native)


def inspect(model: _arguments.Name, **options: Unpack[LoadOptions]) -> dict[str, Any]:
    """What a loaded model's info() would say, with no weights downloaded or loaded: among the rest, whether
    it "fits" this machine, on what "device", and with what "context_that_fits"."""
    name = _arguments.path(model)
    return dict(_native.Result("inspect", name, load_json(dict(options)), download_listener()).json())


class Loaded:
    """Safe from several threads, whose calls are batched together. A pickle holds the model's name and
    options, not its weights."""

    model_path: str
    _kind: ClassVar[int]
    _options: dict[str, Any]
    _open: _native.Handle | None

    def __init__(self, model_path: _arguments.Name, **options: Unpack[LoadOptions]) -> None:
        """`model_path` is a Hub id, a folder, a .gguf file, or repo:QUANT."""
        self.__setstate__({"model_path": reference(model_path), "_options": options})

    def _load(self) -> _native.Handle:
        name, options = _arguments.path(self.model_path), load_json(self._options)
        return _native.Handle("model", "load", self._kind, name, options, download_listener())

    @property
    def _handle(self) -> _native.Handle:
        handle = self._open
        if handle is None:
            raise ValueError("the model is closed")
        if handle.inherited():
            handle = self._open = self._load()
        return handle

    def info(self) -> dict[str, Any]:
        """The model's shape, formats and device, with counts of its work so far under "metrics"."""
        return dict(_native.Result("model_info", self._handle).json())

    def close(self) -> None:
        """Frees the model once the calls in progress have ended."""
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_open"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open = self._load()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model_path!r})"
