"""One store's folder inside a `Disk` directory, and the folders that dead runs left there.

A live run holds a lock on its `owner.json`, which the kernel drops however the process ends.
"""

import contextlib
import json
import os
import pathlib
import re
import secrets
import socket
import warnings
from typing import BinaryIO, NamedTuple

from jaxbuf._display import show_bytes
from jaxbuf._files import system
from jaxbuf._files.system import reason

_FOLDER = re.compile(r"jaxbuf-[0-9a-f]{16}")
_CHUNK = re.compile(r"chunk-\d+(-\d+)?\.(npy|partial)")
_OWNER = "owner.json"
_DRAFT = "owner.json.partial"
_IN_MEMORY = ("tmpfs", "ramfs")
_REMOTE = ("nfs", "nfs4", "lustre", "cifs", "smb3", "gpfs", "beegfs", "ceph", "wekafs")
_reported: set[pathlib.Path] = set()
_looked_at: set[pathlib.Path] = set()


class RunFolder:
    """The folder for one store's chunks. It exists, and is locked, from `make` until `remove`."""

    def __init__(self, directory: pathlib.Path, name: int) -> None:
        self.directory = directory
        self.path = directory / f"jaxbuf-{name:016x}"
        self._owner: BinaryIO | None = None

    def make(self) -> None:
        """Makes the folder, unless an earlier call did. After an `OSError`, nothing is left."""
        if self._owner is not None:
            return
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.remove)
            self.path.mkdir(parents=True, exist_ok=True)
            # The file gets its name once it is locked, so that `leftovers` never sees it free.
            self._owner = (self.path / _DRAFT).open("wb")
            descriptor = self._owner.fileno()
            owner = {
                "host": socket.gethostname(),
                "pid": os.getpid(),
                "locked": _lock(descriptor, exclusive=True),
                "inode": os.fstat(descriptor).st_ino,
            }
            # Where locks are mandatory, as on SMB, no other descriptor may write to the file.
            self._owner.write(json.dumps(owner).encode())
            self._owner.flush()
            (self.path / _DRAFT).rename(self.path / _OWNER)
            on_failure.pop_all()

    def chunk(self, number: int, group: int) -> pathlib.Path:
        return self.path / f"chunk-{number:08d}{f'-{group}' if group else ''}.npy"

    def unlock(self) -> None:
        """Closes this process's descriptor of the lock. In a forked child, the parent keeps it."""
        owner = self._owner
        self._owner = None
        if owner is not None:
            with contextlib.suppress(OSError):
                owner.close()

    def remove(self) -> None:
        self.unlock()  # A network filesystem keeps a deleted file for as long as it is open.
        with contextlib.suppress(OSError):
            remove_run(self.path)


def _lock(descriptor: int, exclusive: bool) -> bool:
    import fcntl  # Not on Windows, where `Host` still works.

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def cannot_write(directory: pathlib.Path, error: OSError) -> OSError:
    return type(error)(
        f"Disk cannot write to {directory}: {reason(error)}. Choose a folder that you can write "
        "to, on a disk with free space."
    )


def prepare(directory: pathlib.Path) -> None:
    """Makes sure that `directory` can be written, and warns once of each dead run's chunks."""
    if not system.IS_POSIX:
        raise OSError("Disk needs a POSIX system, such as Linux, macOS or WSL. Use Host instead.")
    with contextlib.ExitStack() as cleanup:
        probe = RunFolder(directory, secrets.randbits(64))
        cleanup.callback(probe.remove)
        try:
            probe.make()
            probe.unlock()
            remove_run(probe.path)
            dead = [x for x in leftovers(directory) if x.nbytes and x.path not in _reported]
        except OSError as error:
            raise cannot_write(directory, error) from None
    _warn_of_filesystem(directory)
    _reported.update(x.path for x in dead)
    for certain, whose, flag in ((True, "ended", ""), (False, "may have ended", " --force")):
        if sizes := [x.nbytes for x in dead if x.certain == certain]:
            warnings.warn(
                f"{directory} holds {show_bytes(sum(sizes))} of leftover chunks from {len(sizes)} "
                f"run(s) that {whose}. To remove them: python -m jaxbuf clean{flag} {directory}",
                stacklevel=2,
            )


def _warn_of_filesystem(directory: pathlib.Path) -> None:
    """Warns once if a directory is not on a local disk."""
    if directory in _looked_at:
        return
    _looked_at.add(directory)
    kind = system.filesystem_of(directory) or ""
    if kind in _IN_MEMORY:
        consequence = "so its chunks take the host's memory, as with Host, instead of disk space"
    elif kind in _REMOTE or kind.partition(".")[0] == "fuse":
        consequence = (
            "so a batch that is not cached may take far longer than from a local disk, and a lost "
            "connection can kill the process"
        )
    else:
        return
    warnings.warn(
        f"Disk's directory {directory} is on a filesystem of type {kind}, {consequence}. Choose a "
        "folder on a local disk. Checkpoints can be saved anywhere.",
        stacklevel=3,
    )


class Leftover(NamedTuple):
    """A run's folder whose lock is free."""

    path: pathlib.Path
    nbytes: int
    certain: bool
    """False where a free lock proves nothing: the run was on another host or got no lock, or the
    folder is a copy, which a run whose directory was moved may still be using."""


def leftovers(directory: pathlib.Path) -> list[Leftover]:
    """Returns the folders in `directory` that no live run is known to own."""
    found = []
    for path in sorted(directory.iterdir()):
        if not _FOLDER.fullmatch(path.name) or path.is_symlink():
            continue
        with contextlib.suppress(OSError, ValueError, KeyError), (path / _OWNER).open() as file:
            owner = json.load(file)
            if _lock(file.fileno(), exclusive=False) or not owner["locked"]:
                inode = os.fstat(file.fileno()).st_ino
                is_original = owner.get("inode", inode) == inode
                certain = owner["locked"] and owner["host"] == socket.gethostname() and is_original
                nbytes = sum(chunk.stat().st_size for chunk in _chunks(path))
                found.append(Leftover(path, nbytes, certain))
    return found


def _chunks(folder: pathlib.Path) -> list[pathlib.Path]:
    return [path for path in folder.iterdir() if _CHUNK.fullmatch(path.name)]


def remove_run(folder: pathlib.Path) -> None:
    """Deletes what jaxbuf wrote in a run's folder, and the folder if nothing else is in it."""
    for path in [*_chunks(folder), folder / _DRAFT, folder / _OWNER]:
        path.unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()
