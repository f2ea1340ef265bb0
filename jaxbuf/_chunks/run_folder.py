"""One run's folder inside a `Disk` directory, and the folders that dead runs left there.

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
from typing import NamedTuple

from jaxbuf._display import show_bytes

_FOLDER = re.compile(r"jaxbuf-[0-9a-f]{16}")
_CHUNK = re.compile(r"chunk-\d+(-\d+)?\.(npy|partial)")
_OWNER, _DRAFT = "owner.json", "owner.json.partial"
_reported: set[pathlib.Path] = set()


class RunFolder:
    """A new, locked folder for chunks."""

    def __init__(self, directory: pathlib.Path, name: int) -> None:
        self.path = directory / f"jaxbuf-{name:016x}"
        try:
            self.path.mkdir(parents=True)
            # The file gets its name once it is locked, so that `leftovers` never sees it free.
            self._owner = (self.path / _DRAFT).open("wb")
            locked = _lock(self._owner.fileno(), exclusive=True)
            owner = {"host": socket.gethostname(), "pid": os.getpid(), "locked": locked}
            # Where locks are mandatory, as on SMB, no other descriptor may write to it.
            self._owner.write(json.dumps(owner).encode())
            self._owner.flush()
            (self.path / _DRAFT).rename(self.path / _OWNER)
        except OSError as error:
            with contextlib.suppress(OSError, AttributeError):
                self._owner.close()
            with contextlib.suppress(OSError):
                remove(self.path)
            raise type(error)(
                f"Disk cannot write to {directory}: {error.strerror or error}. Choose a folder "
                "that you can write to, on a disk with room."
            ) from None

    def chunk(self, number: int, group: int) -> pathlib.Path:
        return self.path / f"chunk-{number:08d}{f'-{group}' if group else ''}.npy"

    def disown(self) -> None:
        """Closes a forked child's copy of the lock, which would otherwise outlive the run."""
        self._owner.close()

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            remove(self.path)
        self._owner.close()


def _lock(descriptor: int, exclusive: bool) -> bool:
    import fcntl  # Not on Windows, where `Host` still works.

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def prepare(directory: pathlib.Path) -> None:
    """Makes sure that `directory` can be written, and warns once of each dead run's chunks."""
    if os.name != "posix":
        raise OSError("Disk needs a POSIX system, such as Linux, macOS or WSL. Use Host instead.")
    RunFolder(directory, secrets.randbits(64)).remove()
    dead = [x for x in leftovers(directory) if x.nbytes and x.path not in _reported]
    _reported.update(x.path for x in dead)
    for certain, whose, flag in ((True, "ended", ""), (False, "may have ended", " --force")):
        if found := [x.nbytes for x in dead if x.certain == certain]:
            warnings.warn(
                f"{directory} holds {show_bytes(sum(found))} of leftover chunks from {len(found)} "
                f"run(s) that {whose}. To remove them: python -m jaxbuf clean{flag} {directory}",
                stacklevel=2,
            )


class Leftover(NamedTuple):
    """A run's folder whose lock is free."""

    path: pathlib.Path
    nbytes: int
    certain: bool
    """False if the run was on another host or got no lock, so that a free lock proves nothing."""


def leftovers(directory: pathlib.Path) -> list[Leftover]:
    """Returns the folders in `directory` that no live run is known to own."""
    found = []
    for path in sorted(directory.iterdir()):
        if not _FOLDER.fullmatch(path.name) or path.is_symlink():
            continue
        with contextlib.suppress(OSError, ValueError, KeyError), (path / _OWNER).open() as file:
            owner = json.load(file)
            if _lock(file.fileno(), exclusive=False) or not owner["locked"]:
                certain = owner["locked"] and owner["host"] == socket.gethostname()
                found.append(Leftover(path, sum(x.stat().st_size for x in _chunks(path)), certain))
    return found


def _chunks(folder: pathlib.Path) -> list[pathlib.Path]:
    return [path for path in folder.iterdir() if _CHUNK.fullmatch(path.name)]


def remove(folder: pathlib.Path) -> None:
    """Deletes what jaxbuf wrote in a run's folder, and the folder if nothing else is in it."""
    for path in [*_chunks(folder), folder / _DRAFT, folder / _OWNER]:
        path.unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()
