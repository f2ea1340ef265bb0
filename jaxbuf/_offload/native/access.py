"""Calls the C library on one store, and shares that store's lock with it."""

import ctypes
import functools
import threading
from collections.abc import Sequence

import numpy as np

from jaxbuf._offload import handles
from jaxbuf._offload.native import library
from jaxbuf._offload.native.library import Library
from jaxbuf._offload.native.structs import StoreStruct
from jaxbuf._offload.requests import LeafRead, WantedRows


class NativeStore:
    """Lets C find a store, and is that store's reentrant lock, for a `threading.Condition`.

    Hold the lock to call any other method but `fetch`.
    """

    def __init__(self, loaded: Library, struct: StoreStruct) -> None:
        self._library = loaded
        self._struct = struct
        self._store = ctypes.addressof(struct)
        self._among_python_threads = threading.Lock()
        self._owner: int | None = None
        self._depth = 0
        self._c_lock: int | None = loaded.quick.jaxbuf_open(self._store)
        """The lock that C takes. It is None once the store is closed."""
        if not self._c_lock:
            raise MemoryError("There is not enough memory for the index of the chunks.")

    def acquire(self) -> None:
        if self._is_owned():
            self._depth += 1
        else:
            self._acquire_restore(1)

    def release(self, *_: object) -> None:
        if self._depth > 1:
            self._depth -= 1
        else:
            self._release_save()

    __enter__ = acquire
    __exit__ = release

    def _is_owned(self) -> bool:
        return self._owner == threading.get_ident()

    def _acquire_restore(self, depth: int) -> None:
        self._among_python_threads.acquire()
        # A thread that gave up the GIL here would keep C waiting until it had got that back.
        if self._c_lock and not self._library.quick.jaxbuf_try_lock(self._c_lock):
            self._library.slow.jaxbuf_lock(self._c_lock)
        self._owner = threading.get_ident()
        self._depth = depth

    def _release_save(self) -> int:
        depth = self._depth
        self._owner = None
        if self._c_lock:
            self._library.quick.jaxbuf_unlock(self._c_lock)
        self._among_python_threads.release()
        return depth

    def close(self) -> None:
        """Takes the store away from C. From now on the lock serves Python's threads alone."""
        if self._c_lock:
            self._library.quick.jaxbuf_close(self._c_lock)
            self._c_lock = None

    def gather(
        self,
        version: int,
        reads: Sequence[LeafRead],
        wanted: WantedRows,
        columns: Sequence[np.ndarray],
        outs: Sequence[np.ndarray],
    ) -> bool:
        """Fills `outs` and returns True, or returns False if a row cannot be read."""
        call = library.describe(rows=wanted.rows.shape[1], columns=len(columns), reads=reads)
        buffers = self._buffers(version, wanted, *columns, *outs)
        return bool(self._library.slow.jaxbuf_gather(self._store, call.tobytes(), buffers))

    def fetch(self, reads: Sequence[LeafRead], wanted: WantedRows) -> None:
        """Brings rows from the disk into memory. Call it without the lock."""
        call = library.describe(rows=wanted.rows.shape[1], reads=reads)
        self._library.slow.jaxbuf_fetch(call.tobytes(), self._buffers(0, wanted))

    def update(
        self,
        version: int,
        leaves: Sequence[LeafRead],
        wanted: WantedRows,
        values: Sequence[np.ndarray],
    ) -> bool:
        """Writes the values and advances the version, or returns False if Python must do that."""
        call = library.describe(rows=wanted.rows.shape[1], columns=len(values), reads=leaves)
        values = [np.ascontiguousarray(x) for x in values]
        buffers = self._buffers(version, wanted, *values, np.empty(*handles.TYPE))
        return bool(self._library.slow.jaxbuf_update(self._store, call.tobytes(), buffers))

    def hand_over(
        self, counts: np.ndarray, places: tuple[LeafRead, ...], columns: Sequence[np.ndarray]
    ) -> "NativeHandOver":
        return NativeHandOver(self._library, self._struct, counts, places, columns)

    def _buffers(self, version: int, wanted: WantedRows, *more: np.ndarray) -> "_Pointers":
        counters = (np.ascontiguousarray(x, np.int32) for x in wanted)
        return _Pointers([handles.make(self._struct.name, version), *counters, *more])


class NativeHandOver:
    """The steps of a hand-over that makes, seals or deletes a chunk. See `receive.c`."""

    def __init__(
        self,
        loaded: Library,
        struct: StoreStruct,
        counts: np.ndarray,
        places: tuple[LeafRead, ...],
        columns: Sequence[np.ndarray],
    ) -> None:
        self._library = loaded
        self._struct = struct
        self._store = ctypes.addressof(struct)
        self._call = _hand_over_call(len(columns[0]) // struct.streams if columns else 0, places)
        arrays = [np.ascontiguousarray(x) for x in (counts, *columns)]
        self._buffers = _Pointers([arrays[0], *arrays])  # No step looks at the handle.
        self._blocks = loaded.quick.jaxbuf_count_kept(self._store, self._buffers)
        self._appended = 0

    def drop(self) -> list[int]:
        """Drops the oldest blocks. Returns the numbers of the full chunks that have none left."""
        emptied = (ctypes.c_int64 * self._struct.slot_count)()
        return emptied[: self._library.quick.jaxbuf_drop(self._store, self._buffers, emptied)]

    @property
    def has_more_blocks(self) -> bool:
        return self._appended < self._blocks

    def append(self) -> None:
        """Appends as many of the new blocks as the filling chunk takes."""
        scratch = (ctypes.c_int64 * self._struct.chunk_blocks)()
        append = self._library.slow.jaxbuf_append
        self._appended += append(self._store, self._call, self._buffers, self._appended, scratch)

    def end(self) -> None:
        self._library.quick.jaxbuf_end_hand_over(self._store, self._buffers)


@functools.lru_cache(maxsize=64)
def _hand_over_call(rows: int, places: tuple[LeafRead, ...]) -> bytes:
    return library.describe(rows=rows, columns=len(places), reads=places).tobytes()


class _Pointers:
    """An argument of a C function: the addresses of some arrays, which it keeps alive."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = arrays
        self._as_parameter_ = (ctypes.c_void_p * len(arrays))(*[x.ctypes.data for x in arrays])
