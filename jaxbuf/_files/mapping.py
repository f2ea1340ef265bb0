"""Memory maps of files, and advice to the kernel about them."""

import ctypes
import functools
import mmap
import os
import sys
import weakref

import numpy as np

from jaxbuf._files import system

if system.IS_POSIX:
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
    """Mapped bytes that NumPy can view. They are unmapped when the last array over them is gone."""

    def __init__(self, address: int, size: int, writable: bool) -> None:
        data = (address, not writable)
        self.__array_interface__ = {"version": 3, "data": data, "typestr": "|u1", "shape": (size,)}
        weakref.finalize(self, _unmap, os.getpid(), address, size).atexit = False


def _unmap(process: int, address: int, size: int) -> None:
    if os.getpid() == process:  # A forked child may have something else there.
        _libc().munmap(address, size)


def map_file(
    descriptor: int, size: int, *, scattered: bool = True, copy_on_write: bool = False
) -> np.ndarray:
    """Maps an open file as a byte array. Unlike `numpy.memmap`, the array holds no descriptor.

    Args:
        descriptor: The file.
        size: How many bytes it has.
        scattered: Tells the kernel not to read ahead.
        copy_on_write: Makes the array writable. Pages that are written move into memory, and the
            file stays as it is.
    """
    access = mmap.PROT_READ | (mmap.PROT_WRITE if copy_on_write else 0)
    sharing = mmap.MAP_PRIVATE if copy_on_write else mmap.MAP_SHARED
    address = _libc().mmap(None, size, access, sharing, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if scattered:
        _libc().madvise(address, size, mmap.MADV_RANDOM)
    if sys.platform == "linux":  # A forked worker would keep a deleted file's disk space in use.
        _libc().madvise(address, size, mmap.MADV_DONTFORK)
    return np.asarray(_Mapping(address, size, writable=copy_on_write))


def request(begin: np.ndarray, end: np.ndarray) -> None:
    """Asks the kernel to read the address ranges from `begin` to `end`, merging adjacent ones."""
    if not len(begin):
        return
    begin = np.sort(begin) & -mmap.PAGESIZE
    end = np.sort(end)
    gaps = np.flatnonzero(begin[1:] > end[:-1])
    begin = begin[np.append(0, gaps + 1)]
    end = end[np.append(gaps, -1)]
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
