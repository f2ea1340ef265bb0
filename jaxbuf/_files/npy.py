"""The header and the checksum of the `.npy` files that jaxbuf writes."""

import functools

import numpy as np
import xxhash

FILE_BYTES = 1 << 25
"""The size that chunks and a checkpoint's other files aim for."""
BYTES_HEADER = 128
"""The size of the header of a flat array of bytes."""


@functools.lru_cache(maxsize=64)
def header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """Returns the header that precedes an array's bytes in its `.npy` file."""
    # A chunk's header is compared byte for byte, so its spelling must not follow NumPy's version.
    descr = np.lib.format.dtype_to_descr(dtype)
    shape = tuple(map(int, shape))
    text = ascii({"descr": descr, "fortran_order": False, "shape": shape})
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text.encode()


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def checksum(head: bytes, body: np.ndarray) -> int:
    digest = xxhash.xxh3_64(head)
    digest.update(body.data)
    return digest.intdigest()
