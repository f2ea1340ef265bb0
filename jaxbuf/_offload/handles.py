"""Handles: the small arrays by which states name their stores.

A handle has three uint32 words: a store's random 64-bit name, and the store's version.

A state gets its store when its first block leaves the device. Until then it can be copied freely,
as over the devices of a `pmap`, and its handle is *blank*. A blank handle names a store that stays
empty. In place of a version it holds the number of its *family*, which every store that is made
from it remembers. The highest bit of the name tells the two kinds apart.
"""

import secrets
from typing import Any

import numpy as np

SHAPE = (1, 3)
TYPE = (SHAPE, np.uint32)


def new_name(blank: bool) -> int:
    return secrets.randbits(62) | 1 << (62 if blank else 63)


def make(name: int, number: int) -> np.ndarray:
    return np.array([[name >> 32, name & 0xFFFFFFFF, number]], np.uint32)


def name(handle: np.ndarray) -> int:
    high, low, _ = handle[0].tolist()
    return high << 32 | low


def number(handle: np.ndarray) -> int:
    """Returns the version of a store's handle, or the family of a blank one."""
    return int(handle[0, 2])


def is_blank(handles: Any) -> Any:
    """Returns for each of `[..., 3]` handles whether it is blank. They may be JAX arrays."""
    return handles[..., 0] < np.uint32(1 << 31)


def each(handles: np.ndarray) -> np.ndarray:
    """Returns the handles of all lanes and shards as a sequence of single handles."""
    return handles.reshape(-1, *SHAPE)
