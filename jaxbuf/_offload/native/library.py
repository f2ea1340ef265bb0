"""Loads the C library, and lets it call Python functions."""

import ctypes
import functools
import hashlib
import logging
import math
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbuf._offload.native import build
from jaxbuf._offload.requests import HostFunction, LeafRead, Shapes

PYTHON, GATHER, PREFETCH = range(3)
"""The kinds of call. The handler tries the last two in C before it falls back to Python."""

_POINTER = ctypes.c_void_p
_NAME = ctypes.c_uint64
_NUMBER = ctypes.c_int64
_SIGNATURES: dict[str, list[Any]] = {
    "open": [_NAME, *[_NUMBER] * 7],
    "close": [_NAME, _NUMBER],
    "point": [_NAME, _NUMBER, _POINTER, _NUMBER, _POINTER],
    "join": [_POINTER, _POINTER, _NUMBER, _NUMBER, _POINTER, _NUMBER],
    "gather": [_POINTER, _POINTER],
    "prefetch": [_POINTER, _POINTER, ctypes.c_int],
}
_loading = threading.Lock()


def get() -> ctypes.CDLL | None:
    """Returns the library, or None if it cannot be built or `JAXBUF_NATIVE` is 0."""
    with _loading:
        return _load()


def stop() -> None:
    """Waits for the library's calls that are under way, and makes all later ones fail."""
    if _load.cache_info().currsize and (loaded := _load()):
        loaded.jaxbuf_stop()


@functools.cache
def _load() -> ctypes.CDLL | None:
    setting = os.environ.get("JAXBUF_NATIVE", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"JAXBUF_NATIVE must be 0, 1 or unset; got {setting!r}.")
    try:
        if setting == "0":
            raise OSError("JAXBUF_NATIVE is 0")
        loaded = build.load()
    except OSError as error:
        if setting == "1":
            raise OSError(f"JAXBUF_NATIVE=1 requires the native reader, but {error}.") from None
        logging.getLogger("jaxbuf").warning(
            "Host and Disk are slower without jaxbuf's native reader, which is not in use: %s.",
            error,
        )
        return None
    for name, arguments in _SIGNATURES.items():
        getattr(loaded, f"jaxbuf_{name}").argtypes = arguments
    loaded.jaxbuf_start(_call_python, _POINTER(threading.main_thread().ident))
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
        (ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize), shape, dtype)
        for shape, dtype in (*operands, *results)
    ]
    _exposed[key] = _Exposed(function, len(operands), buffers)
    return key


@ctypes.CFUNCTYPE(None, _NUMBER, ctypes.POINTER(_POINTER), _POINTER, _NUMBER)
def _call_python(key: int, addresses: Any, message: int, size: int) -> None:
    text = b""
    try:
        function, operands, buffers = _exposed[key]
        arrays: list[np.ndarray] = [
            np.ndarray(shape, dtype, memory.from_address(addresses[i] or 0))
            for i, (memory, shape, dtype) in enumerate(buffers)
        ]
        function(arrays[:operands], arrays[operands:])
    except BaseException as error:
        text = f"{type(error).__name__}: {error}".encode(errors="backslashreplace")
        text = text[: size - 1].decode(errors="ignore").encode()
    ctypes.memmove(message, text, len(text) + 1)


def describe(
    key: int,
    kind: int,
    group: int = 0,
    rows: int = 0,
    columns: int = 0,
    reads: Sequence[LeafRead] = (),
) -> np.ndarray:
    """Encodes the `Call` struct of `jaxbuf.h`."""
    fields = (field for read in reads for field in read[1:])
    return np.array([key, kind, group, rows, columns, len(reads), *fields], np.int64)


def join(out: np.ndarray, columns: Sequence[np.ndarray], source: np.ndarray) -> None:
    """Fills `out`, `[N, rows, bytes]`, with the blocks `source` of `columns`, side by side."""
    loaded = get()
    if loaded and all(x.flags.c_contiguous for x in columns):
        table = np.array([(x.ctypes.data, x.shape[2]) for x in columns], np.int64).tobytes()
        blocks = source.astype(np.int64, copy=False).tobytes()
        loaded.jaxbuf_join(out.ctypes.data, blocks, *out.shape[:2], table, len(columns))
    else:
        np.concatenate([x[source] for x in columns], axis=2, out=out)
