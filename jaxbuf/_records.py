"""Rows as bytes: the records in a chunk's `.npy` file, and the files of a checkpoint."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from jaxbuf._spec import Leaf, Path, Spec, is_key, show

FILE_BYTES = 1 << 25
"""The size that chunks and a checkpoint's other files aim for."""
_NUMPY_HEADER_LIMIT = 9000


@dataclasses.dataclass(frozen=True)
class Record:
    """Some leaves of one row, one after the other with no padding."""

    spec: Spec
    leaves: tuple[int, ...]

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(self.spec.leaves[i].nbytes for i in self.leaves)

    def offset(self, leaf: int) -> int:
        """The byte at which a leaf begins."""
        return sum(self.spec.leaves[i].nbytes for i in self.leaves[: self.leaves.index(leaf)])

    def dtype(self) -> np.dtype:
        """One named field per leaf; or plain bytes, where `numpy.load` would refuse the names."""
        fields = [_field(self.spec.leaves[i]) for i in self.leaves]
        names = [name for name, _, _ in fields]
        if len(set(names)) == len(names) and len(ascii(fields)) < _NUMPY_HEADER_LIMIT:
            return np.dtype(fields)
        return np.dtype((np.void, self.nbytes))


def field_name(path: Path) -> str:
    """A leaf's name in a `.npy` file."""
    return show(path).encode("ascii", "backslashreplace").decode()


def _field(leaf: Leaf) -> tuple[str, str, tuple[int, ...]]:
    name = field_name(leaf.path)
    if is_key(leaf.dtype):
        return name, leaf.word.str, (*leaf.shape, leaf.dtype.itemsize // 4)
    known_to_numpy = leaf.dtype.type.__module__ == "numpy"
    return name, (leaf.dtype if known_to_numpy else leaf.word).str, leaf.shape


def header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """What precedes an array's bytes in its `.npy` file.

    A chunk's header is compared byte for byte, so its spelling must not follow NumPy's version.
    """
    descr, shape = np.lib.format.dtype_to_descr(dtype), tuple(map(int, shape))
    text = ascii({"descr": descr, "fortran_order": False, "shape": shape})
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text.encode()


def show_bytes(nbytes: int) -> str:
    """A size as messages spell it."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} bytes"


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A flat uint8 view of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


def checksum(head: bytes, body: np.ndarray) -> int:
    """The checksum of a `.npy` file with this header and these flat bytes."""
    digest = xxhash.xxh3_64(head)
    digest.update(body.data)
    return digest.intdigest()


SEGMENT = np.dtype([("stream", "<i4"), ("first", "<i4"), ("count", "<i4"), ("row", "<i4")])
"""`count` rows of a file from `row` on are those of `stream` from `first` on. A stream's oldest
stored row is number 0."""


def segments(**columns: np.ndarray) -> np.ndarray:
    """A `SEGMENT` array from its columns, without the empty segments."""
    table = np.empty(len(columns["count"]), SEGMENT)
    for name, values in columns.items():
        table[name] = values
    return table[table["count"] > 0]


class Sealed(NamedTuple):
    """A `.npy` file that will never change, and so can be linked."""

    path: pathlib.Path
    rows: int
    checksum: int


@dataclasses.dataclass
class Piece:
    """One file's worth of steps on their way into a checkpoint."""

    record: Record
    segments: np.ndarray
    rows: Callable[[], np.ndarray]
    """Gives the `[rows, record.nbytes]` bytes."""
    sealed: Callable[[], Sealed | None] = lambda: None
    block_rows: int = 0
    """For a chunk, the rows in each of its blocks."""
    release: Callable[[], object] = lambda: None
    """Ends the checkpoint's need for it."""


class Source(Protocol):
    """One shard's steps in a checkpoint. Streams are numbered within the shard."""

    def read(self, leaves: Sequence[int], stream: np.ndarray, row: np.ndarray) -> list[np.ndarray]:
        """The `[N, leaf.nbytes]` bytes of each leaf at `[N]` rows."""

    def chunks(self, record: Record, block_rows: int) -> list[tuple[Sealed, np.ndarray]]:
        """The verified chunk files with their segments, if they have this form; else none."""
