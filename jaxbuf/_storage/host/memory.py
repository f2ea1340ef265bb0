"""Reads rows by their addresses, so that a batch from hundreds of chunks is one NumPy call.

Callers keep every address alive and mapped for the duration of the call.
"""

import ctypes
import functools
import mmap
import os
import pathlib
import sys
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

if sys.platform != "win32":  # `Host` works there, and needs no prefetcher.
    import resource

_WIDE_ROW = 1 << 14
_CACHED_BYTES = 120 << 10


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _view(address: int, owner: object = None, **layout: Any) -> np.ndarray:
    interface = {"version": 3, "data": (address, True), **layout}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


@functools.cache
def _everything(width: int) -> np.ndarray:
    """An array whose element `a - 1` is the `width` bytes at address `a`. Only ever index it."""
    return _view(1, typestr=f"|V{width}", shape=(sys.maxsize // width,), strides=(1,))


def gather(out: np.ndarray, addresses: np.ndarray) -> None:
    """Fills each row of the contiguous `[N, words]` `out` with the bytes at its address."""
    width = out.shape[1] * out.itemsize
    if width >= _WIDE_ROW:  # A call per row is cheaper than the second copy below.
        first = address_of(out)
        for row, address in enumerate(addresses.tolist()):
            ctypes.memmove(first + row * width, address, width)
    else:  # Indexing makes a temporary array, so take what fits the cache at a time.
        source, step = _everything(width), _CACHED_BYTES // width
        target, places = out.view(source.dtype)[:, 0], addresses - 1
        for begin in range(0, len(out), step):
            target[begin : begin + step] = source[places[begin : begin + step]]


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, number, number, number, ctypes.c_int64]
    libc.mmap.restype = pointer
    libc.munmap.argtypes = [pointer, size]
    libc.madvise.argtypes = [pointer, size, number]
    libc.mincore.argtypes = [pointer, size, pointer]
    return libc


class _Mapping:
    """Unmaps when the last array over it is gone."""

    def __init__(self, address: int, size: int) -> None:
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


def map_file(path: pathlib.Path, size: int) -> np.ndarray:
    """The bytes of a file that must have `size` of them.

    Unlike `numpy.memmap` this keeps no descriptor open, and asks the kernel not to read ahead.
    """
    with path.open("rb", buffering=0) as file:
        found = os.fstat(file.fileno()).st_size
        if found != size:
            raise OSError(
                f"it is {'cut short' if found < size else 'too long'}: {found} bytes of {size}"
            )
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _libc().madvise(address, size, mmap.MADV_RANDOM)
    return _view(address, _Mapping(address, size), typestr="|u1", shape=(size,))


class Prefetcher:
    """Requests a batch's rows from the disk together, instead of one page fault at a time.

    That takes a system call per row, more than a read from the page cache does. So it happens only
    if one of a few probed rows is not cached, or if a recent batch waited for the disk.
    """

    _PROBES, _MEMORY, _TRUSTED_SECONDS = 3, 16, 0.01

    def __init__(self) -> None:
        self._wary, self._faults, self._answer = 0, 0, ctypes.create_string_buffer(1)
        self._next_probe = 0.0

    def before(self, extents: Callable[[], tuple[np.ndarray, np.ndarray]]) -> None:
        """`extents` gives the addresses at which the reads that follow begin and end."""
        self._faults = _major_faults()
        if not self._wary and time.monotonic() < self._next_probe:
            return
        begin, end = extents()
        if not len(begin):
            return
        if self._wary or any(map(self._absent, begin[:: -(-len(begin) // self._PROBES)].tolist())):
            self._wary = max(self._wary - 1, 0)
            request(begin, end)
        else:
            self._next_probe = time.monotonic() + self._TRUSTED_SECONDS

    def after(self) -> None:
        if _major_faults() > self._faults:
            self._wary = self._MEMORY

    def _absent(self, address: int) -> bool:
        failed = _libc().mincore(address & -mmap.PAGESIZE, 1, self._answer)
        return not failed and not self._answer.raw[0] & 1


def request(begin: np.ndarray, end: np.ndarray) -> None:
    """Starts reading from each `begin` to its `end`. Adjacent reads, as in a slice, are one."""
    begin, end = np.sort(begin) & -mmap.PAGESIZE, np.sort(end)
    gap = np.flatnonzero(begin[1:] > end[:-1])
    begin, end = begin[np.append(0, gap + 1)], end[np.append(gap, -1)]
    advise = _libc().madvise
    for address, size in zip(begin.tolist(), (end - begin).tolist(), strict=True):
        advise(address, size, mmap.MADV_WILLNEED)


def _major_faults() -> int:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_majflt
