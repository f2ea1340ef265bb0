"""Finds a Zstandard library whose functions the native decoder can call."""

import contextlib
import ctypes
import importlib.util

_FUNCTIONS = ("ZSTD_createDCtx", "ZSTD_freeDCtx", "ZSTD_DCtx_refPrefix", "ZSTD_decompressDCtx")
"""In the order of the struct `Zstandard` in decode.c."""
_SYSTEM_LIBRARIES = ("libzstd.so.1", "libzstd.1.dylib")


def functions() -> "ctypes.Array[ctypes.c_void_p] | None":
    """Returns the functions' addresses, or None if no library has them."""
    # Of the two extension modules in the zstandard package, only this one exports them.
    module = importlib.util.find_spec("zstandard._cffi")
    for name in filter(None, (module.origin if module else None, *_SYSTEM_LIBRARIES)):
        with contextlib.suppress(OSError, AttributeError):
            found = ctypes.CDLL(name)
            addresses = [ctypes.cast(found[x], ctypes.c_void_p) for x in _FUNCTIONS]
            return (ctypes.c_void_p * len(addresses))(*addresses)
    return None
