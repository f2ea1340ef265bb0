"""The file of one part of a chunk: how it is written, mapped and recognised again.

A path can come to lead to another file, as when the user moves the `Disk` directory to a larger
disk and leaves a symbolic link. A map then still shows the first file, and the second may be an
out-of-date copy. So nothing here trusts a path: each use compares the file that it has opened with
the one that it expects.
"""

import contextlib
import dataclasses
import os
import pathlib
from typing import BinaryIO

import numpy as np

from jaxbuf._files import mapping, npy
from jaxbuf._files.encodings import FileContents
from jaxbuf._files.exchange import SealedFile
from jaxbuf._files.system import reason


class _Damaged(Exception):
    """Says what is wrong with a file's contents."""


@dataclasses.dataclass(frozen=True)
class ChunkFile:
    sealed: SealedFile
    identity: os.stat_result
    """What `stat` gave for the file when it was written or mapped."""

    @classmethod
    def at(cls, sealed: SealedFile) -> "ChunkFile":
        """Returns the file that is now at the path of `sealed`."""
        return cls(sealed, os.stat(sealed.path))

    @property
    def path(self) -> pathlib.Path:
        return self.sealed.path

    def is_same(self, found: os.stat_result) -> bool:
        return os.path.samestat(found, self.identity)

    def is_in_place(self) -> bool:
        """Returns whether the path still leads to this file."""
        try:
            return self.is_same(os.stat(self.path))
        except OSError:
            return False

    def map(self, head: bytes, scattered: bool = True) -> tuple["ChunkFile", np.ndarray]:
        """Maps the file at the path, and returns it with the bytes after its header `head`.

        If the path leads to a copy, that must have the right checksum. An `OSError` names the file.
        """
        try:
            with open(self.path, "rb", buffering=0) as file:
                found = os.fstat(file.fileno())
                self._check_size(found)
                contents = mapping.map_file(file.fileno(), found.st_size, scattered=scattered)
            if contents[: len(head)].tobytes() != head:
                raise _Damaged("its header is damaged")
            body = contents[len(head) :]
            if not self.is_same(found) or found.st_mtime_ns != self.identity.st_mtime_ns:
                self._check_checksum(head, body)
        except FileNotFoundError:
            raise self._lost("it is missing") from None
        except _Damaged as damage:
            raise self._lost(damage) from None
        except OSError as error:
            raise OSError(f"Cannot read the chunk {self.path}: {reason(error)}.") from error
        return ChunkFile(self.sealed, found), body

    def map_for_changes(self, head: bytes) -> np.ndarray:
        """Maps this very file so that changes stay in memory. Returns the bytes after `head`."""
        with self.reopen("rb") as file:
            contents = mapping.map_file(file.fileno(), self.sealed.nbytes, copy_on_write=True)
        return contents[len(head) :]

    def reopen(self, mode: str) -> BinaryIO:
        """Opens this very file, or raises an `OSError` if the path leads elsewhere."""
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(open(self.path, mode, buffering=0))
            found = os.fstat(file.fileno())
            if not self.is_same(found) or found.st_size != self.sealed.nbytes:
                raise OSError(f"{self.path} was replaced")
            on_failure.pop_all()
        return file  # type: ignore[return-value]

    def overwrite(self, contents: FileContents) -> "ChunkFile | None":
        """Gives a dead part's file new rows. Returns None if it is not the store's alone any more.

        That keeps the file's cached pages and its map, which cost more than its bytes do.
        """
        head, body = _as_bytes(contents)
        try:
            with self.reopen("r+b") as file:
                found = os.fstat(file.fileno())
                if found.st_nlink != 1 or found.st_size != len(head) + body.nbytes:
                    return None
                identity = _write_all(file, head, body)
        except OSError:
            return None
        return ChunkFile(self.sealed._replace(checksum=npy.checksum(head, body)), identity)

    def delete(self) -> None:
        """Removes the file. If that fails, it goes with its folder when the store is closed."""
        with contextlib.suppress(OSError):
            os.unlink(self.path)

    def _check_size(self, found: os.stat_result) -> None:
        expected = self.sealed.nbytes
        if found.st_size != expected:
            how = "cut short" if found.st_size < expected else "too long"
            raise _Damaged(f"it is {how}: {found.st_size} bytes of {expected}")

    def _check_checksum(self, head: bytes, body: np.ndarray) -> None:
        mapping.request_all(body)
        if npy.checksum(head, body) != self.sealed.checksum:
            raise _Damaged("it is damaged, or was replaced by a copy that is out of date")

    def _lost(self, cause: object) -> OSError:
        return OSError(
            f"Cannot read the chunk {self.path}: {cause}. Its steps are lost to this run; restore "
            "a checkpoint."
        )


def write(path: pathlib.Path, contents: FileContents) -> ChunkFile:
    """Writes a new file, which gets its name only once it is whole. A failure leaves no file."""
    head, body = _as_bytes(contents)
    draft = path.with_suffix(".partial")
    try:
        with open(draft, "wb", buffering=0) as file:
            identity = _write_all(file, head, body)
        os.rename(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    size = len(head) + body.nbytes
    sealed = SealedFile(path, contents.rows, npy.checksum(head, body), size, contents.encoding)
    return ChunkFile(sealed, identity)


def _as_bytes(contents: FileContents) -> tuple[bytes, np.ndarray]:
    """Returns a file's header, and the bytes after it."""
    return npy.header(contents.dtype, contents.shape), npy.as_bytes(contents.body)


def _write_all(file: BinaryIO, head: bytes, body: np.ndarray) -> os.stat_result:
    for remaining in (memoryview(head), body.data):
        while len(remaining):
            remaining = remaining[file.write(remaining) :]
    return os.fstat(file.fileno())
