"""What this operating system and its filesystems offer."""

import contextlib
import errno
import importlib.util
import os
import pathlib
import re
from collections.abc import Iterator

IS_POSIX = all(importlib.util.find_spec(name) for name in ("fcntl", "resource"))
"""Windows is not. There jaxbuf maps and locks no file itself, and has no native library."""
_MORE_DESCRIPTORS = (
    "each Disk buffer keeps a file open, one for each member under vmap or pmap; raise the limit "
    "on open files with `ulimit -n`"
)
_MOUNTS = pathlib.Path("/proc/self/mounts")


def sync(descriptor: int, flush_drive: bool) -> None:
    """Waits until a file or a folder is on its drive, where the filesystem can tell.

    On macOS that may be the drive's own cache. `flush_drive` also empties that, for all files.
    """
    import fcntl

    with _unless_unsupported():
        os.fsync(descriptor)
    if flush_drive and hasattr(fcntl, "F_FULLFSYNC"):
        with _unless_unsupported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextlib.contextmanager
def _unless_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):
            raise


def filesystem_of(folder: pathlib.Path) -> str | None:
    """Returns the type of a folder's filesystem, such as "ext4". Only Linux tells."""
    try:
        lines = map(os.fsdecode, _MOUNTS.read_bytes().split(b"\n")[:-1])
    except OSError:
        return None
    # Of two mounts at one place, the later one hides the earlier.
    kinds = {_unescaped(place): kind for _, place, kind, *_ in (x.split(" ") for x in lines)}
    real = pathlib.Path(os.path.realpath(folder))
    return next((kinds[str(x)] for x in (real, *real.parents) if str(x) in kinds), None)


def _unescaped(place: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), place)


def reason(error: BaseException) -> str:
    """Returns the cause of an error, without the number and the path that an `OSError` adds."""
    cause = getattr(error, "strerror", None) or str(error)
    return f"{cause} ({_MORE_DESCRIPTORS})" if _lacks_descriptors(error) else cause


def add_advice(error: BaseException) -> None:
    """Adds a note to an error of the system whose cure its own text does not give."""
    if _lacks_descriptors(error):
        error.add_note(f"Note that {_MORE_DESCRIPTORS}.")


def _lacks_descriptors(error: BaseException) -> bool:
    return getattr(error, "errno", None) == errno.EMFILE
