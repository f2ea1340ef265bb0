"""The Python side of `reader.c`: loading it, its tables, and the functions that it calls back."""

import atexit
import ctypes
import functools
import hashlib
import logging
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbuf._chunks import build

PYTHON, GATHER, PREFETCH = range(3)
"""The kinds of call. The handler tries the last two in C before it falls back to Python."""

HostFunction = Callable[[list[np.ndarray], list[np.ndarray]], None]
"""A function that reads the operands and fills the results. It must not keep either."""
Shapes = Sequence[tuple[tuple[int, ...], Any]]

_POINTER, _NAME, _NUMBER = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int64
_SIGNATURES: dict[str, list[Any]] = {
    "open": [_NAME, *[_NUMBER] * 7],
    "close": [_NAME],
    "point": [_NAME, _NUMBER, _POINTER, _NUMBER, _POINTER],
    "join": [_POINTER, _POINTER, _NUMBER, _NUMBER, _POINTER, _NUMBER],
    "gather": [_POINTER, _POINTER],
    "prefetch": [_POINTER, _POINTER, ctypes.c_int],
}
_loading = threading.Lock()


def library() -> ctypes.CDLL | None:
    """Returns the native reader, or None if it cannot be built or `JAXBUF_NATIVE` is 0."""
    with _loading:
        return _load()


@functools.cache
def _load() -> ctypes.CDLL | None:
    if (setting := os.environ.get("JAXBUF_NATIVE", "")) not in ("", "0", "1"):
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
    atexit.register(id, _Stop(loaded))
    return loaded


class _Stop:
    """Stops the library when `atexit` lets go of it, after every handler that may use a buffer."""

    def __init__(self, loaded: ctypes.CDLL) -> None:
        self._library, self._process = loaded, os.getpid()

    def __del__(self) -> None:
        if os.getpid() == self._process:  # `multiprocessing` clears the handlers of a child.
            self._library.jaxbuf_stop()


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
    key: int, kind: int, group: int = 0, rows: int = 0, columns: int = 0, reads: Any = ()
) -> np.ndarray:
    """Encodes the `Call` struct of `reader.c`. Each of `reads` is a `LeafRead`."""
    fields = (field for read in reads for field in read[1:])
    return np.array([key, kind, group, rows, columns, len(reads), *fields], np.int64)


def join(out: np.ndarray, columns: Sequence[np.ndarray], source: np.ndarray) -> None:
    """Fills `out`, `[N, rows, bytes]`, with the blocks `source` of `columns`, side by side."""
    if (loaded := library()) and all(x.flags.c_contiguous for x in columns):
        table = np.array([(x.ctypes.data, x.shape[2]) for x in columns], np.int64).tobytes()
        blocks = source.astype(np.int64, copy=False).tobytes()
        loaded.jaxbuf_join(out.ctypes.data, blocks, *out.shape[:2], table, len(columns))
    else:
        np.concatenate([x[source] for x in columns], axis=2, out=out)


class AddressTable:
    """The address of each block of one group, for the native reader."""

    def __init__(self, loaded: ctypes.CDLL, name: int, group: int, *sizes: int) -> None:
        self._library, self._name, self._group = loaded, name, group
        if not loaded.jaxbuf_open(name, group, *sizes):
            raise MemoryError("There is no memory for the index of the chunks.")

    def point(self, blocks: np.ndarray, contents: np.ndarray | None) -> None:
        """Records where some blocks lie in a part's `contents`, or with None that they are gone.

        `blocks` is `[3, N]` int64: cells, block numbers and positions. The contents must live until
        their blocks have been pointed elsewhere, or the table is closed.
        """
        base = None if contents is None else contents.ctypes.data
        self._library.jaxbuf_point(self._name, self._group, blocks.tobytes(), blocks.shape[1], base)

    def gather(self, reads: Any, wanted: Any, columns: Any, outs: Any) -> bool:
        """Fills `outs` and returns True, or returns False if a block is missing."""
        return self._run(self._library.jaxbuf_gather, reads, wanted, columns, outs)

    def prefetch(self, reads: Any, wanted: Any) -> None:
        """Brings the rows from the disk into memory."""
        self._run(self._library.jaxbuf_prefetch, reads, wanted, (), (), 1)

    def close(self) -> None:
        self._library.jaxbuf_close(self._name)

    def _run(
        self, function: Any, reads: Any, wanted: Any, columns: Any, outs: Any, *more: int
    ) -> bool:
        call = describe(0, PYTHON, self._group, wanted.rows.shape[1], len(columns), reads)
        handle = np.array(divmod(self._name, 2**32), np.uint32)
        arrays = [handle, *(np.ascontiguousarray(x, np.int32) for x in wanted), *columns, *outs]
        buffers = (_POINTER * len(arrays))(*[x.ctypes.data for x in arrays])
        return bool(function(call.ctypes.data, buffers, *more))
