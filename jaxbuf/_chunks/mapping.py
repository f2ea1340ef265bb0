"""Memory maps of chunk files."""

import ctypes
import functools
import mmap
import os
import pathlib
import sys
import types
import weakref

import numpy as np

if sys.platform != "win32":  # `Host` works there, and maps nothing.
    import resource

_REQUEST_BYTES = 1 << 17


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, number, number, number, ctypes.c_int64]
    libc.mmap.restype = pointer
    libc.munmap.argtypes = [pointer, size]
    libc.madvise.argtypes = [pointer, size, number]
    return libc


class _Mapping:
    """Unmaps when the last array over it is gone."""

    def __init__(self, address: int, size: int) -> None:
        weakref.finalize(self, _unmap, os.getpid(), address, size).atexit = False


def _unmap(process: int, address: int, size: int) -> None:
    if os.getpid() == process:  # A forked child may have something else there.
        _libc().munmap(address, size)


def map_file(path: pathlib.Path, size: int, scattered: bool = True) -> np.ndarray:
    """Maps a file read-only as a byte array. Raises an `OSError` unless it has `size` bytes."""
    # Unlike `numpy.memmap` this keeps no descriptor open, and asks the kernel not to read ahead.
    with open(path, "rb", buffering=0) as file:
        found = os.fstat(file.fileno()).st_size
        if found != size:
            how = "cut short" if found < size else "too long"
            raise OSError(f"it is {how}: {found} bytes of {size}")
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if scattered:
        _libc().madvise(address, size, mmap.MADV_RANDOM)
    if sys.platform == "linux":  # A forked worker would keep the file's room after it is deleted.
        _libc().madvise(address, size, mmap.MADV_DONTFORK)
    interface = {"version": 3, "data": (address, True), "typestr": "|u1", "shape": (size,)}
    owner = _Mapping(address, size)
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


def request(begin: np.ndarray, end: np.ndarray) -> None:
    """Asks the kernel to read the address ranges from `begin` to `end`, merging adjacent ones."""
    if not len(begin):
        return
    begin, end = np.sort(begin) & -mmap.PAGESIZE, np.sort(end)
    gap = np.flatnonzero(begin[1:] > end[:-1])
    begin, end = begin[np.append(0, gap + 1)], end[np.append(gap, -1)]
    advise = _libc().madvise
    for address, size in zip(begin.tolist(), (end - begin).tolist(), strict=True):
        advise(address, size, mmap.MADV_WILLNEED)


def request_all(array: np.ndarray) -> None:
    """Starts reading all of a contiguous array."""
    begin = np.arange(array.ctypes.data, array.ctypes.data + array.nbytes, _REQUEST_BYTES)
    for address in (begin & -mmap.PAGESIZE).tolist():  # The kernel limits what one call reads.
        _libc().madvise(address, _REQUEST_BYTES, mmap.MADV_WILLNEED)


def disk_reads() -> int:
    """Returns a count that grows whenever this thread reads from a disk."""
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_majflt + usage.ru_inblock
