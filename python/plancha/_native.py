"""plancha.h through ctypes, which releases the GIL for each call."""

import atexit
import ctypes
import functools
import hashlib  # noqa: F401 (a conda Python must load its libcrypto before our library loads an older one)
import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint8, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# A wheel has bin/ and lib/ inside the package; a checkout has them in its build folder.
PREFIX = Path(__file__).resolve().parent
if not (PREFIX / "lib").is_dir():
    PREFIX = Path(os.environ.get("PLANCHA_BUILD") or PREFIX.parents[1] / "build")
_library = ctypes.CDLL(str(PREFIX / "lib" / "libplancha.so"))

LLM, EMBEDDER, RERANKER, CLASSIFIER, BARE, TRANSCRIBER = range(6)
PROGRESS, TEXT, LOGITS, STOPPING, STEP, WEIGHT = 0, 1, 2, 4, 8, 16

_EXCEPTIONS: dict[int, type[Exception]] = {
    1: ValueError,
    2: FileNotFoundError,
    3: ValueError,
    4: NotImplementedError,
    5: OSError,
    6: MemoryError,
}


class Array(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_size_t),
        ("data", c_void_p),
        ("bytes", c_size_t),
    )


class Image(ctypes.Structure):
    _fields_ = (("bytes", c_void_p), ("size", c_size_t), ("width", c_int), ("height", c_int))


class Audio(ctypes.Structure):
    _fields_ = (
        ("path", c_char_p),
        ("bytes", c_char_p),
        ("samples", POINTER(c_float)),
        ("count", c_size_t),
        ("sampling_rate", c_int),
    )


class Event(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("user", c_void_p),
        ("text", c_char_p),
        ("index", c_size_t),
        ("done", c_int64),
        ("total", c_int64),
        ("rows", c_size_t),
        ("length", c_size_t),
        ("vocabulary", c_size_t),
        ("tokens", POINTER(c_int32)),
        ("scores", POINTER(c_float)),
        ("stop", POINTER(c_uint8)),
        ("weight", POINTER(Array)),
    )


class KernelCall(ctypes.Structure):
    _fields_ = (
        ("user", c_void_p),
        *((name, POINTER(c_float)) for name in ("x", "y", "z", "result")),
        ("rows", c_size_t),
        ("width", c_size_t),
        ("parameters", POINTER(c_float)),
    )


KernelFunction = ctypes.CFUNCTYPE(c_void_p, POINTER(KernelCall))
_Callback = ctypes.CFUNCTYPE(c_int, POINTER(Event))
_OBJECT = _OUT = c_void_p
_LIST = (c_void_p, c_void_p, c_size_t)
_ARRAYS = (POINTER(Array), c_size_t)
_IMAGES = (POINTER(Image), c_size_t)
_LISTENER = (_Callback, c_void_p)

# The result, then the parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "version": (c_char_p,),
    "result_json": (c_char_p, _OBJECT),
    "result_text": (c_void_p, _OBJECT, c_size_t, _OUT),
    "result_tokens": (POINTER(c_int32), _OBJECT, c_size_t, _OUT),
    "result_matrix": (POINTER(c_float), _OBJECT, c_size_t, _OUT, _OUT),
    "devices": (c_int, _OUT),
    "options": (c_int, _OUT),
    "inspect": (c_int, c_char_p, c_char_p, *_LISTENER, _OUT),
    "load": (c_int, c_int, c_char_p, c_char_p, *_LISTENER, _OUT),
    "load_arrays": (c_int, c_char_p, *_ARRAYS, c_char_p, *_LISTENER, _OUT),
    "model_info": (c_int, _OBJECT, _OUT),
    "generate": (c_int, _OBJECT, *_LIST, c_char_p, _OUT),
    "chat_with": (c_int, _OBJECT, c_char_p, *_IMAGES, c_char_p, _OUT),
    "stream_collect": (c_int, _OBJECT, *_LISTENER, _OUT),
    "stream_next": (c_int, _OBJECT, c_int, _OUT),
    "stream_done": (c_int, _OBJECT),
    "embed": (c_int, _OBJECT, *_LIST, c_char_p, *_LISTENER, _OUT),
    "embed_tokens": (c_int, _OBJECT, *_LIST, c_char_p, *_LISTENER, _OUT),
    "embed_images": (c_int, _OBJECT, *_IMAGES, c_char_p, *_LISTENER, _OUT),
    "embed_each_token": (c_int, _OBJECT, *_LIST, c_char_p, *_LISTENER, _OUT),
    "similarity": (c_int, c_char_p, c_void_p, c_size_t, c_void_p, c_size_t, c_size_t, c_int, _OUT),
    "rerank_with": (c_int, _OBJECT, *_LIST, c_char_p, *_LISTENER, _OUT),
    "classify": (c_int, _OBJECT, *_LIST, *_LISTENER, _OUT),
    "transcribe": (c_int, _OBJECT, POINTER(Audio), c_size_t, c_char_p, *_LISTENER, _OUT),
    "audio_features": (c_int, _OBJECT, POINTER(Audio), _OUT),
    "forward_with": (c_int, _OBJECT, c_char_p, *_ARRAYS, c_int, *_LISTENER, _OUT),
    "input_embeddings": (c_int, _OBJECT, c_void_p, c_size_t, c_int, _OUT),
    "generate_from": (c_int, _OBJECT, c_char_p, *_ARRAYS, c_char_p, _OBJECT, c_int, *_LISTENER, _OUT),
    "loss": (c_int, c_char_p, c_void_p, c_void_p, c_size_t, c_size_t, _OUT),
    "tokenizer_load": (c_int, c_char_p, *_LISTENER, _OUT),
    "model_tokenizer": (c_int, _OBJECT, _OUT),
    "tokenizer_size": (c_int, _OBJECT),
    "tokenize": (c_int, _OBJECT, *_LIST, c_int, c_int, _OUT),
    "detokenize": (c_int, _OBJECT, c_void_p, c_size_t, c_int, _OUT),
    "apply_chat_template": (c_int, _OBJECT, c_char_p, c_char_p, c_int, _OUT),
    "decoder_new": (c_int, _OBJECT, c_int, _OUT),
    "decoder_push": (c_int, _OBJECT, c_int32, _OUT),
    "decoder_finish": (c_int, _OBJECT, _OUT),
    "register_kernel": (c_int, c_char_p, KernelFunction, c_void_p),
    "runner_new": (c_int, c_char_p, _OUT),
    "run_kernel": (
        c_int,
        _OBJECT,
        c_char_p,
        c_void_p,
        c_size_t,
        c_size_t,
        c_size_t,
        c_void_p,
        c_size_t,
        _OUT,
    ),
    "pull": (c_int, c_char_p, c_int, *_LISTENER, _OUT),
    "cached_models": (c_int, _OUT),
    "remove_model": (c_int, c_char_p, c_int, _OUT),
    "export": (c_int, c_char_p, c_char_p, c_char_p, *_ARRAYS, *_LISTENER),
    "read_weights": (c_int, c_char_p, *_LISTENER),
    "write_weights": (c_int, c_char_p, *_ARRAYS),
    "to_grilly_config": (c_int, c_char_p, _OUT),
    "from_grilly_config": (c_int, c_char_p, _OUT),
    "grilly_layers": (c_int, c_char_p, _OUT),
    **{
        f"{kind}_free": (None, _OBJECT)
        for kind in ("result", "model", "stream", "tokenizer", "decoder", "runner")
    },
}


@functools.cache
def function(name: str) -> Any:
    found = getattr(_library, f"plancha_{name}")
    found.restype, *found.argtypes = _SIGNATURES[name]
    return found


def version() -> str:
    return str(function("version")().decode())


class _Exit:
    """Python ends a daemon thread by unwinding it, which aborts the process if it is within the library. So
    at exit, other threads' calls are cancelled and waited for, and their threads end with SystemExit."""

    def __init__(self) -> None:
        self.thread: int | None = None  # that runs the exit, and may still make calls
        self.callers: list[int] = []  # a thread for each call in progress
        self.streams: weakref.WeakSet[Handle] = weakref.WeakSet()
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self._begin)

    def _after_fork(self) -> None:
        self.callers[:] = [it for it in self.callers if it == threading.get_ident()]

    def _begin(self) -> None:
        self.thread = threading.get_ident()
        while any(it != self.thread for it in self.callers.copy()):
            time.sleep(0.005)
        for stream in list(self.streams):
            stream.free()

    def check(self, get_ident: Callable[[], int] = threading.get_ident) -> None:
        if self.thread not in (None, get_ident()):
            raise SystemExit

    def call(self, native: Any, *values: Any, get_ident: Callable[[], int] = threading.get_ident) -> Any:
        self.callers.append(get_ident())
        try:
            self.check()
            return native(*values)
        finally:
            self.callers.remove(get_ident())


EXIT = _Exit()


class Listener:
    """A callback for one call. An exception in it, Ctrl-C included, cancels the call and is raised by it."""

    def __init__(self, on_event: Callable[[Event], None] | None = None) -> None:
        self.failures: list[BaseException] = []
        answers = self._answer(on_event, self.failures)
        next(answers)
        self.callback = _Callback(answers.send)

    # A generator, since it resumes inside its `try`. A function would meet a pending Ctrl-C before its
    # first line, and ctypes would drop the exception.
    @staticmethod
    def _answer(
        on_event: Callable[[Event], None] | None, failures: list[BaseException]
    ) -> Generator[int, Any, None]:
        try:
            while True:
                event = yield 0
                EXIT.check()
                if on_event:
                    on_event(event.contents)
        except GeneratorExit:
            return
        except BaseException as failure:
            failures.append(failure)
        while True:
            yield 1


def call(name: str, *arguments: Any) -> None:
    """Raises what the status stands for. A Listener fills the callback's two parameters."""
    failures: list[BaseException] = []
    values: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Listener):
            failures = argument.failures
            values += (argument.callback, None)
        else:
            values.append(argument)
    status = EXIT.call(function(name), *values)
    if failures:
        raise failures.pop()
    if status:
        raise _EXCEPTIONS.get(status, RuntimeError)(function("last_error")().decode(errors="replace"))


class Handle:
    """What a function hands out. It is freed with its last reference, so never during a call."""

    def __init__(self, kind: str, maker: str, *arguments: Any) -> None:
        self._as_parameter_ = c_void_p()
        self._process = os.getpid()
        self._free = function(f"{kind}_free")
        call(maker, *arguments, byref(self._as_parameter_))
        if kind == "stream":
            EXIT.streams.add(self)

    def __bool__(self) -> bool:
        return bool(self._as_parameter_)

    def inherited(self, getpid: Callable[[], int] = os.getpid) -> bool:  # bound early, for use at exit
        """Whether a fork has left this object's threads behind."""
        return self._process != getpid()

    def free(self, exit: _Exit = EXIT, null: Callable[[], c_void_p] = c_void_p) -> None:
        if self and not self.inherited():
            try:
                exit.call(self._free, self)
            except SystemExit:
                return
            self._as_parameter_ = null()

    __del__ = free


class Result(Handle):
    def __init__(self, maker: str, *arguments: Any) -> None:
        super().__init__("result", maker, *arguments)

    def json(self) -> Any:
        return json.loads(function("result_json")(self))

    def text(self, index: int = 0) -> str:
        size = c_size_t()
        address = function("result_text")(self, index, byref(size))
        return ctypes.string_at(address, size.value).decode()

    def tokens(self, index: int = 0) -> list[int]:
        count = c_size_t()
        tokens = function("result_tokens")(self, index, byref(count))
        return tokens[: count.value]  # type: ignore[no-any-return]

    def matrix(self, index: int = 0) -> Floats:
        """With no copy: the array keeps this result alive."""
        rows, columns = c_size_t(), c_size_t()
        values = function("result_matrix")(self, index, byref(rows), byref(columns))
        return view(values, rows.value, columns.value, owner=self)


def view(pointer: Any, *shape: int, owner: object = None) -> NDArray[Any]:
    """Of the library's memory."""
    if 0 in shape:
        return np.empty(shape, pointer._type_)
    layout = {"data": (ctypes.addressof(pointer.contents), False), "shape": shape, "version": 3}
    interface = layout | {"typestr": np.dtype(pointer._type_).str}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
