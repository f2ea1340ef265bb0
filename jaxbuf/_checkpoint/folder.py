"""Where a checkpoint's files are: in a directory, or in a dict for `ReplayBuffer.get_state`."""

import abc
import contextlib
import os
import pathlib
import shutil
import stat
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from jaxbuf._files import mapping, system

_COPY_BYTES = 1 << 22


def exists(path: epath.Path) -> bool:
    """Returns whether `path` exists. A local disk's error is raised, not taken for absence."""
    return path.exists() if _is_remote(path) else _mode(path) is not None


def is_folder(path: epath.Path) -> bool:
    """Returns whether `path` is a folder. As in `exists`, a local disk's error is raised."""
    return path.is_dir() if _is_remote(path) else stat.S_ISDIR(_mode(path) or 0)


def _mode(path: epath.Path) -> int | None:
    """Returns a local file's `st_mode`, or None if there is no such file."""
    try:
        return os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None


def _is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in str(path)


class Folder(abc.ABC):
    """A set of files that are read and written by name. A name may contain `/`."""

    @abc.abstractmethod
    def write(self, name: str, *parts: Any) -> None:
        """Writes the concatenation of some bytes-like objects."""

    @abc.abstractmethod
    def read(self, name: str) -> np.ndarray:
        """Returns a file's bytes, or raises `FileNotFoundError`."""

    @abc.abstractmethod
    def describe(self, name: str) -> str:
        """Returns the name by which error messages refer to a file."""

    def add(self, name: str, source: pathlib.Path) -> None:
        """Gives `name` the contents of a local file that never changes."""
        self.write(name, source.read_bytes())

    def local(self, name: str) -> pathlib.Path | None:
        """Returns a file's path if it is on a local filesystem, and otherwise None."""
        return None

    def sync(self, name: str) -> None:
        """Waits until a file, or a folder's list of names, would survive a power cut."""
        return

    def discard(self, name: str) -> None:
        """Deletes a failed save's subfolder, to free its disk space. It ignores errors."""
        path = self.local(name)
        if path is not None:
            shutil.rmtree(path, ignore_errors=True)


class Directory(Folder):
    """A folder at any path that `etils.epath` supports, local or remote."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.remote = _is_remote(path)
        self.path = epath.Path(path if self.remote else os.path.abspath(os.path.expanduser(path)))

    @contextlib.contextmanager
    def _saving(self, name: str) -> Iterator[epath.Path]:
        """Yields the path of `name`, and adds that path to the message of any `OSError`."""
        try:
            yield self.path / name
        except OSError as error:
            raise type(error)(
                f"Cannot save {self.describe(name)}: {system.reason(error)}. Earlier checkpoints "
                "are untouched."
            ) from error

    @contextlib.contextmanager
    def _new(self, name: str) -> Iterator[epath.Path]:
        """Yields the path for a new file, after making its folder and removing any old file."""
        with self._saving(name) as target:
            # `mkdir` raises this if it cannot examine the folder. The write then gives the cause.
            with contextlib.suppress(FileExistsError):
                target.parent.mkdir(parents=True, exist_ok=True)
            if not self.remote:  # An old file may be a hard link to a chunk, which must not change.
                target.unlink(missing_ok=True)
            yield target

    def write(self, name: str, *parts: Any) -> None:
        with self._new(name) as target, target.open("wb") as file:
            for part in parts:
                file.write(bytes(part) if self.remote else part)

    def sync(self, name: str) -> None:
        if self.remote or not system.IS_POSIX:
            return
        with self._saving(name) as path:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                # A save ends with the folder itself, so the drive is flushed once for all files.
                system.sync(descriptor, flush_drive=not name)
            finally:
                os.close(descriptor)

    def read(self, name: str) -> np.ndarray:
        path = self.local(name)
        size = 0 if path is None else path.stat().st_size
        if path is None or not size:
            return np.frombuffer((self.path / name).read_bytes(), np.uint8)
        if not system.IS_POSIX:
            return np.asarray(np.memmap(path, np.uint8, "r"))
        # A `memmap` holds a descriptor, and the traceback of a failed restore would keep it open.
        with path.open("rb", buffering=0) as file:
            return mapping.map_file(file.fileno(), size, scattered=False)

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def add(self, name: str, source: pathlib.Path) -> None:
        with self._new(name) as target:
            if not self.remote:
                with contextlib.suppress(OSError):  # Another filesystem, or one without links.
                    os.link(source, target)
                    return
            with source.open("rb") as original, target.open("wb") as copy:
                while part := original.read(_COPY_BYTES):
                    copy.write(part)  # type: ignore[arg-type]

    def local(self, name: str) -> pathlib.Path | None:
        return None if self.remote else pathlib.Path(self.path, name)


class Spooled(Folder):
    """A remote directory, each of whose files is fetched once into the local folder `spool`."""

    def __init__(self, directory: Directory, spool: str) -> None:
        self._directory = directory
        self._spool = Directory(spool)
        self._fetched: set[str] = set()
        self._lock = threading.Lock()

    def write(self, name: str, *parts: Any) -> None:
        self._directory.write(name, *parts)

    def read(self, name: str) -> np.ndarray:
        self.local(name)
        return self._spool.read(name)

    def describe(self, name: str) -> str:
        return self._directory.describe(name)

    def local(self, name: str) -> pathlib.Path:
        path = pathlib.Path(self._spool.path, name)
        with self._lock:
            if name not in self._fetched:
                path.parent.mkdir(exist_ok=True)
                with (self._directory.path / name).open("rb") as file, path.open("wb") as copy:
                    shutil.copyfileobj(file, copy, _COPY_BYTES)  # type: ignore[misc]
                self._fetched.add(name)
        return path


class DictFolder(Folder):
    """Files that are kept in memory, as a dict from each name to its bytes."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files

    def write(self, name: str, *parts: Any) -> None:
        self.files[name] = b"".join(parts)

    def read(self, name: str) -> np.ndarray:
        if name not in self.files:
            raise FileNotFoundError(name)
        return np.frombuffer(self.files[name], np.uint8)

    def describe(self, name: str) -> str:
        return f"{name} in the snapshot" if name else "The snapshot"
