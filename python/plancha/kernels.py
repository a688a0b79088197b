"""Users' own kernels. docs/extending.md shows how one is written in each language."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _arguments, _native
from ._native import Floats

_PARAMETERS = 8
_functions: list[Any] = []  # a loaded model may still call one that has been replaced


class KernelCall(NamedTuple):
    """Read-only arrays [rows, width], valid during the call. An input that was not given repeats `x`."""

    x: Floats
    y: Floats
    z: Floats
    parameters: Floats


class Kernel:
    """A registered kernel. Calling it runs it on arrays."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._runners: dict[str, _native.Handle] = {}

    def __call__(self, *inputs: Any, parameters: Sequence[float] = (), device: str = "auto") -> Floats:
        """One to three arrays of one shape, whose last axis is a row."""
        arrays = [np.asarray(_arguments.to_numpy(array), np.float32, order="C") for array in inputs]
        shapes = [array.shape for array in arrays]
        if len(set(shapes)) != 1 or not shapes[0]:
            raise ValueError(f"a kernel takes arrays of one shape, not {shapes}")
        runner = self._runners.get(device)
        if runner is None or runner.inherited():
            runner = self._runners[device] = _native.Handle("runner", "runner_new", _arguments.path(device))
        addresses = np.array([array.ctypes.data for array in arrays], np.uintp)
        *leading, width = shapes[0]
        numbers = np.array(parameters, np.float32)
        sizes = len(arrays), math.prod(leading), width
        result = _native.Result(
            "run_kernel",
            runner,
            _arguments.path(self.name),
            addresses.ctypes,
            *sizes,
            numbers.ctypes,
            numbers.size,
        )
        return result.matrix().reshape(shapes[0])


def _bind(function: Callable[[KernelCall], Any]) -> Any:
    problem = ctypes.create_string_buffer(1024)

    def run(pointer: Any) -> int | None:
        try:
            call = pointer.contents
            x, y, z, result = (
                _native.view(it, call.rows, call.width) for it in (call.x, call.y, call.z, call.result)
            )
            for array in x, y, z:
                array.flags.writeable = False
            made = function(KernelCall(x, y, z, _native.view(call.parameters, _PARAMETERS).copy()))
            if np.shape(made) != result.shape:
                raise ValueError(f"it returned the shape {np.shape(made)}, not {result.shape}")
            result[:] = made
        except BaseException as error:
            problem.value = repr(error).encode("ascii", "backslashreplace")[:1000]
            return ctypes.addressof(problem)
        return None

    _functions.append(_native.KernelFunction(run))
    return _functions[-1]


def register_kernel(
    name: str,
    *,
    glsl: str | None = None,
    spirv: bytes | None = None,
    cuda: str | None = None,
    cpu: Callable[[KernelCall], Any] | None = None,
    parameters: Sequence[float] = (),
    whole_rows: bool = False,
) -> Kernel:
    """Lets a model name the kernel as its `activation` or `logits_processor`, in this process."""
    if spirv is not None and len(spirv) % 4:
        raise ValueError(f"kernel {name!r} is not SPIR-V")
    words = None if spirv is None else np.frombuffer(spirv, np.uint32)
    options = {
        "name": name,
        "glsl": glsl,
        "spirv": words,
        "cuda": cuda,
        "parameters": parameters,
        "whole_rows": whole_rows,
    }
    function = _bind(cpu) if cpu else _native.KernelFunction()
    _native.call("register_kernel", _arguments.to_json(options), function, None)
    return Kernel(name)
