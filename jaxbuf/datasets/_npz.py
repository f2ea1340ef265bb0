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

from jaxbuf._files import npy_header
from jaxbuf.datasets._damage import damaged, raise_if_machine_failed

_READ_BYTES = 1 << 16
_PART_BYTES = 1 << 18
_LOCAL_HEADER = struct.Struct("<26xHH")
"""The fixed part of a zip member's header, which ends in the lengths of the two other parts."""
_ENCRYPTED = 1
"""A bit of a zip member's flags."""
_BROKEN = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    NotImplementedError,
    UnicodeDecodeError,
    npy_header.BadHeader,
)
"""The errors that a broken archive causes."""


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    """Reports a broken archive as damage to `what`. Other errors pass through."""
    try:
        yield
    except _BROKEN as error:
        if isinstance(error, zipfile.BadZipFile) and _hides_failed_read(error):
            raise_if_machine_failed(what, error.__context__ or error)
        raise damaged(what, error) from error
    except OSError as error:
        if error.errno is None:  # This is how `bz2` reports a broken stream.
            raise damaged(what, error) from error
        error.filename = error.filename or str(what)
        raise


def _hides_failed_read(error: zipfile.BadZipFile) -> bool:
    """Returns whether `zipfile` says "not a zip file" only because it could not read the file."""
    hidden = error.__context__
    if not isinstance(hidden, OSError) or hidden.__traceback__ is None:
        return False
    # The context can also be an unrelated error that the caller is handling.
    return hidden.__traceback__.tb_frame.f_globals is vars(zipfile)


class Archive(Mapping[str, Any]):
    """The arrays of an open `.npz`, by name. They stay readable after it is closed."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._name = archive.filename or "The .npz"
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
        """Returns a `Member`, or reads all of an array whose rows cannot be read in order."""
        info = self._members[key]
        path = self._archive.filename
        with self._open(key) as (file, header):
            plain = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            by_row = plain and not header.fortran_order
            if by_row and isinstance(path, str) and os.path.isfile(path):
                return Member(path, info, header.shape, header.dtype, file.tell())
            return _read_array(file, header)

    def read_whole(self, key: str) -> np.ndarray:
        """Returns one array, read into memory."""
        with self._open(key) as (file, header):
            return _read_array(file, header)

    @contextlib.contextmanager
    def _open(self, key: str) -> Iterator[tuple[IO[bytes], npy_header.Header]]:
        """Yields a member's file, at the array's first byte, and its checked header."""
        info = self._members[key]
        if info.header_offset < 0 or info.flag_bits & _ENCRYPTED:
            raise damaged(self._name, f"'{key}' lies outside the file, or is encrypted")
        with _reading(self._name), self._archive.open(info) as file:
            header = npy_header.read(file)
            if header.dtype.hasobject:
                raise damaged(self._name, f"'{key}' holds Python objects, and nothing is unpickled")
            if file.tell() + header.array_bytes != info.file_size:
                cause = f"'{key}' has {info.file_size} bytes for the shape {header.shape}"
                raise damaged(self._name, cause)
            yield file, header


@contextlib.contextmanager
def open_archive(path: os.PathLike[str]) -> Iterator[Archive]:
    """Opens the `.npz` at `path`."""
    with _reading(path):
        archive = zipfile.ZipFile(path)
    with archive:
        yield Archive(archive)


def _read_array(file: IO[bytes], header: npy_header.Header) -> np.ndarray:
    """Reads the array that follows a header. It reads in parts, so that it holds no second copy."""
    data = np.empty(header.array_bytes, np.uint8)
    for begin in range(0, len(data), _PART_BYTES):
        wanted = min(_PART_BYTES, len(data) - begin)
        part = file.read(wanted)
        if len(part) < wanted:
            raise EOFError(f"'{file.name}' ends early")
        data[begin : begin + wanted] = np.frombuffer(part, np.uint8)
    return np.ndarray(header.shape, header.dtype, data, order="F" if header.fortran_order else "C")


class Member:
    """One array of an `.npz`. A slice must not begin before the previous one's end.

    A compressed member has no random access, and `zipfile` cannot duplicate a position in one. So
    this inflates the bytes itself, and `fork` gives a second position without starting over.
    """

    def __init__(
        self, path: str, info: zipfile.ZipInfo, shape: tuple[int, ...], dtype: np.dtype, header: int
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self._path = path
        self._info = info
        self._header = header
        with open(path, "rb") as file:
            file.seek(info.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            self._offset = file.tell() + sum(lengths)
        self._end = self._offset + info.compress_size
        deflated = info.compress_type == zipfile.ZIP_DEFLATED
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS) if deflated else None
        self._position = 0
        """The uncompressed bytes that were read so far. `_offset` is the next byte in the file."""
        self._checksum = 0

    def fork(self) -> "Member":
        """Returns a copy that reads on from this position, independently of this one."""
        other = copy.copy(self)
        other._inflater = None if self._inflater is None else self._inflater.copy()
        return other

    def __getitem__(self, rows: slice) -> np.ndarray:
        begin, end, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        first = self._header + begin * row_bytes
        assert first >= self._position
        with _reading(self._path), open(self._path, "rb") as file:
            while self._position < first:
                self._next(file, min(first - self._position, _PART_BYTES))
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
            raise damaged(self._path, f"'{self._info.filename}' fails its checksum")
        return data
