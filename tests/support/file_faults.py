"""Makes one chosen file operation fail, whichever code or thread asks for it."""

import builtins
import contextlib
import errno
import fcntl
import io
import itertools
import mmap
import os

import pytest

from jaxbuf._files import mapping

_NEED_SPACE = ("mkdir", "link", "rename", "replace", "pwrite", "sendfile", "fsync")
_OTHERS = ("open", "stat", "fstat", "unlink", "rmdir", "listdir", "scandir")
CAUSES = f"{os.strerror(errno.ENOSPC)}|{os.strerror(errno.EIO)}"


class Fault:
    """Fails operation number `at` among those on the files under `root`.

    With `lasting`, only operations that need disk space count, and all later ones fail too.
    """

    def __init__(self, root, at, lasting):
        self._root = os.path.realpath(root)
        self._at = at
        self._lasting = lasting
        self._numbers = itertools.count()
        self.failed = []
        """The name and the path of each operation that it has failed."""
        self.operations = 0

    def consider(self, name, target, needs_space):
        path = self._path_of(target)
        if not path.startswith(self._root) or (self._lasting and not needs_space):
            return
        number = next(self._numbers)
        self.operations = max(self.operations, number + 1)
        if number == self._at or (self._lasting and number > self._at):
            self.failed.append((name, path))
            code = errno.ENOSPC if needs_space else errno.EIO
            raise OSError(code, os.strerror(code), path)

    def _path_of(self, target):
        if isinstance(target, int):
            with contextlib.suppress(OSError):
                return os.readlink(f"/proc/self/fd/{target}")
        return os.fsdecode(target) if isinstance(target, str | bytes | os.PathLike) else ""

    @contextlib.contextmanager
    def active(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in (*_NEED_SPACE, *_OTHERS):
                patch.setattr(os, name, self._guarded(getattr(os, name), name in _NEED_SPACE))
            for module, name in ((fcntl, "flock"), (mmap, "mmap"), (mapping, "map_file")):
                patch.setattr(module, name, self._guarded(getattr(module, name), False))
            opener = self._opener(io.open)
            patch.setattr(builtins, "open", opener)
            patch.setattr(io, "open", opener)
            try:
                yield self
            finally:
                self._root = "\0"  # Files that are still open must work again too.

    def _guarded(self, function, needs_space):
        def guarded(*arguments, **options):
            target = arguments[0] if arguments else None
            self.consider(function.__name__, target, needs_space)
            return function(*arguments, **options)

        return guarded

    def _opener(self, original):
        def opener(target, mode="r", *arguments, **options):
            self.consider("open", target, "w" in mode)
            file = original(target, mode, *arguments, **options)
            writes = "w" in mode or "+" in mode
            ours = self._path_of(target).startswith(self._root)
            return _WrittenFile(file, self) if writes and ours else file

        return opener


class _WrittenFile:
    """A file whose `write` counts as an operation. One that fails has written half of its data."""

    def __init__(self, file, fault):
        self._file = file
        self._fault = fault

    def write(self, data):
        try:
            self._fault.consider("write", self._file.fileno(), True)
        except OSError:
            self._file.write(data[: len(data) // 2])
            raise
        return self._file.write(data)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._file.close()
