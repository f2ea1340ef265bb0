"""Loads the C library, and lets it call Python functions."""

import ctypes
import functools
import hashlib
import itertools
import logging
import math
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbuf._files import system
from jaxbuf._offload import cpus
from jaxbuf._offload.native import build, zstd
from jaxbuf._offload.requests import HostCall, HostFunction, LeafRead, Shapes

PYTHON, GATHER, PREFETCH, RECEIVE, UPDATE = range(5)
"""The kinds of call. The handler tries all but the first in C before it falls back to Python."""

_POINTER = ctypes.c_void_p
_NUMBER = ctypes.c_int64
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "open": (_POINTER, [_POINTER]),
    "close": (None, [_POINTER]),
    "lock": (None, [_POINTER]),
    "try_lock": (ctypes.c_int, [_POINTER]),
    "unlock": (None, [_POINTER]),
    "gather": (ctypes.c_int, [_POINTER] * 3),
    "update": (ctypes.c_int, [_POINTER] * 3),
    "fetch": (None, [_POINTER] * 2),
    "drop": (_NUMBER, [_POINTER] * 3),
    "count_kept": (_NUMBER, [_POINTER] * 2),
    "end_hand_over": (None, [_POINTER] * 2),
    "load_driver": (ctypes.c_char_p, [ctypes.c_char_p, _NUMBER]),
    "append": (_NUMBER, [*[_POINTER] * 3, _NUMBER, _POINTER]),
}
_loading = threading.Lock()


class Library(NamedTuple):
    """The C library, twice."""

    slow: ctypes.CDLL
    """A call through it lets other Python threads run."""
    quick: ctypes.CDLL
    """A call through it keeps the GIL, which can take milliseconds to get back."""


def get() -> Library | None:
    """Returns the library, or None if it cannot be built or `JAXBUF_NATIVE` is 0."""
    with _loading:
        return _load()


def stop() -> None:
    """Waits for the library's calls that are under way, and makes all later ones fail."""
    if _load.cache_info().currsize and (loaded := _load()):
        loaded.slow.jaxbuf_stop()


@functools.cache
def _load() -> Library | None:
    setting = os.environ.get("JAXBUF_NATIVE", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"JAXBUF_NATIVE must be 0, 1 or unset; got {setting!r}.")
    if not system.IS_POSIX and setting != "1":
        return None  # No compiler would help, so there is nothing to say.
    try:
        if not system.IS_POSIX:
            raise OSError("it needs a POSIX system, such as Linux, macOS or WSL")
        if setting == "0":
            raise OSError("JAXBUF_NATIVE is 0")
        built = build.load()
    except OSError as error:
        if setting == "1":
            raise OSError(f"JAXBUF_NATIVE=1 requires the native library, but {error}.") from None
        logging.getLogger("jaxbuf").warning(
            "Host and Disk are slower without jaxbuf's native library, which is not in use: %s.",
            error,
        )
        return None
    loaded = Library(built, ctypes.PyDLL(built._name))
    for view, (name, (result, arguments)) in itertools.product(loaded, _SIGNATURES.items()):
        function = getattr(view, f"jaxbuf_{name}")
        function.restype = result
        function.argtypes = arguments
    main_thread = _POINTER(threading.main_thread().ident)
    built.jaxbuf_start(_call_python, _keep_thread_state, main_thread, cpus.usable())
    if decoder := zstd.functions():
        built.jaxbuf_use_zstandard(decoder)
    return loaded


class _Exposed(NamedTuple):
    function: HostFunction
    operands: int
    buffers: list[tuple[Any, tuple[int, ...], Any]]
    """The ctypes type, the shape and the dtype of each operand and result."""


_exposed: dict[int, _Exposed] = {}


def expose(function: HostFunction, name: str, operands: Shapes, results: Shapes) -> int:
    """Registers `function` for the C handler to call, and returns the key that identifies it.

    Functions of one `name` must do the same. The key is then the same in every process, which a
    program from JAX's persistent cache relies on.
    """
    digest = hashlib.sha256(repr((name, operands, results)).encode()).digest()
    key = int.from_bytes(digest[:7], "little")
    buffers = [
        (ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize), shape, np.dtype(dtype))
        for shape, dtype in (*operands, *results)
    ]
    _exposed[key] = _Exposed(function, len(operands), buffers)
    return key


@ctypes.CFUNCTYPE(None, _NUMBER, ctypes.POINTER(_POINTER), _NUMBER, _POINTER, _NUMBER)
def _call_python(key: int, addresses: Any, first_lane: int, message: int, size: int) -> None:
    text = b""
    try:
        function, operands, buffers = _exposed[key]
        arrays: list[np.ndarray] = [
            np.ndarray(shape, dtype, memory.from_address(addresses[i] or 0))
            for i, (memory, shape, dtype) in enumerate(buffers)
        ]
        function(HostCall(arrays[:operands], arrays[operands:], first_lane))
    except BaseException as error:
        text = f"{type(error).__name__}: {error}".encode(errors="backslashreplace")
        text = text[: size - 1].decode(errors="ignore").encode()
    ctypes.memmove(message, text, len(text) + 1)


@ctypes.CFUNCTYPE(None)
def _keep_thread_state() -> None:
    """Keeps Python's state for one of XLA's threads, which would otherwise be remade at each call.

    Making and freeing that state takes as long as the rest of a short call.
    """
    ctypes.pythonapi.PyGILState_Ensure()


def describe(
    key: int = 0,
    kind: int = PYTHON,
    rows: int = 0,
    columns: int = 0,
    reads: Sequence[LeafRead] = (),
) -> np.ndarray:
    """Encodes the `Call` struct of `jaxbuf.h`."""
    return np.array([key, kind, rows, columns, len(reads), *itertools.chain(*reads)], np.int64)
