"""The structs that Python and C share. `jaxbuf.h` declares the same, and explains their fields.

A store keeps its state in these whether or not the C library is loaded, so there is only one copy.
Whoever puts an address into a struct also holds the object that it points into.
"""

import ctypes
from typing import Any

import numpy as np

CELL = np.dtype([("chunk", np.int64), ("number", np.int32), ("position", np.int32)])
UNMAPPED, PLAIN, ZSTANDARD, DELTAS = range(4)
"""The forms of a part."""


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class PartStruct(ctypes.Structure):
    _fields_ = (
        ("form", ctypes.c_int64),
        *_fields(ctypes.c_void_p, "data offsets reference"),
        *_fields(ctypes.c_int64, "reference_bytes rows bundle_rows in_memory"),
        ("path", ctypes.c_char_p),
        *_fields(ctypes.c_uint64, "device inode"),
        *_fields(ctypes.c_int64, "file_bytes header_bytes"),
    )


class ChunkStruct(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_int64, "number filled live pins"),
        *_fields(ctypes.c_void_p, "cells_address parts_address"),
    )


class HistoryStruct(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32),
        *_fields(ctypes.c_int64, "changes_since_update half_updated"),
    )


class StoreStruct(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_uint64),
        *_fields(ctypes.c_int64, "streams cells block_rows device_rows chunk_blocks"),
        *_fields(ctypes.c_int64, "has_files group_count"),
        *_fields(ctypes.c_void_p, "groups history index next held slots"),
        *_fields(ctypes.c_int64, "slot_count filling wary fetched"),
        ("next_probe", ctypes.c_double),
    )
