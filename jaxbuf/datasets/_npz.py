"""Reads the arrays of an `.npz` file from front to back, without holding them or unpickling."""

import contextlib
import copy
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from jaxbuf.datasets._episodes import damaged

_READ_BYTES = 1 << 16
_SKIP_BYTES = 1 << 18
_LOCAL_HEADER = struct.Struct("<26xHH")
"""The fixed part of a zip member's header, which ends in the lengths of the two other parts."""


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns the errors that a broken archive causes into one that names it."""
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        EOFError,
        NotImplementedError,
        ValueError,
    ) as error:
        raise damaged(what, error) from error


class Archive(Mapping[str, Any]):
    """The arrays of an open `.npz`, by name. They stay readable after it is closed."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._name = archive, archive.filename or "The .npz"
        self._members = {
            x.filename.removesuffix(".npy"): x
            for x in archive.infolist()
            if x.filename.endswith(".npy")
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, key: object) -> bool:
        return key in self._members

    def __getitem__(self, key: str) -> Any:
        """Returns a `Member`, or the whole array if its rows cannot be read one after another."""
        info, path = self._members[key], self._archive.filename
        with reading(self._name), self._archive.open(info) as file:
            shape, by_column, dtype = _header(file)
            if dtype.hasobject:
                raise ValueError(f"'{key}' holds Python objects, and nothing is unpickled")
            if file.tell() + math.prod(shape) * dtype.itemsize != info.file_size:
                raise ValueError(f"'{key}' has {info.file_size} bytes for the shape {shape}")
            plain = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if plain and not by_column and isinstance(path, str) and os.path.isfile(path):
                return Member(path, info, shape, dtype, file.tell())
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def open_archive(path: os.PathLike[str]) -> Iterator[Archive]:
    """Opens the `.npz` at `path`."""
    with reading(path):
        archive = zipfile.ZipFile(path)
    with archive:
        yield Archive(archive)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


class Member:
    """One array of an `.npz`. A slice must not begin before the previous one's end.

    A compressed member has no random access, and `zipfile` cannot duplicate a position in one. So
    this inflates the bytes itself, and `fork` gives a second position without starting over.
    """

    def __init__(
        self, path: str, info: zipfile.ZipInfo, shape: tuple[int, ...], dtype: np.dtype, header: int
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._path, self._info, self._header = path, info, header
        with open(path, "rb") as file:
            file.seek(info.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            self._offset = file.tell() + sum(lengths)
        self._end = self._offset + info.compress_size
        deflated = info.compress_type == zipfile.ZIP_DEFLATED
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS) if deflated else None
        self._position = self._checksum = 0

    def fork(self) -> "Member":
        """Returns a member that goes on from this position by itself."""
        other = copy.copy(self)
        other._inflater = None if self._inflater is None else self._inflater.copy()
        return other

    def __getitem__(self, rows: slice) -> np.ndarray:
        begin, end, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        first = self._header + begin * row_bytes
        assert first >= self._position
        with reading(self._path), open(self._path, "rb") as file:
            while self._position < first:
                self._next(file, min(first - self._position, _SKIP_BYTES))
            data = self._next(file, (end - begin) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(end - begin, *self.shape[1:])

    def _next(self, file: IO[bytes], count: int) -> bytearray:
        """Returns the next `count` bytes, and tests the checksum if they are the last."""
        data = bytearray()
        while missing := count - len(data):
            file.seek(self._offset)
            most = missing if self._inflater is None else _READ_BYTES
            part = raw = file.read(min(most, self._end - self._offset))
            used = len(raw)
            if self._inflater is not None:
                part = b"" if self._inflater.eof else self._inflater.decompress(raw, missing)
                used -= len(self._inflater.unconsumed_tail)
            if not part and (not raw or (self._inflater is not None and self._inflater.eof)):
                raise EOFError(f"'{self._info.filename}' ends early")
            self._offset += used
            data += part
        self._position += count
        self._checksum = zlib.crc32(data, self._checksum)
        if self._position == self._info.file_size and self._checksum != self._info.CRC:
            raise ValueError(f"'{self._info.filename}' fails its checksum")
        return data
