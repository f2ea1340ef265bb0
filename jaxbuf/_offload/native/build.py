"""Compiles the C files on first use, against the installed jaxlib, into the user's cache.

XLA refuses a handler that was built for a later jaxlib than its own, so no one binary would serve
every supported JAX. Building here also keeps the wheel pure.
"""

import contextlib
import ctypes
import hashlib
import itertools
import os
import pathlib
import platform
import shlex
import subprocess
import tempfile

import jax
import xxhash

_HERE = pathlib.Path(__file__).parent
_FLAGS = ("-O3", "-std=gnu11", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden")
_PATIENCE_SECONDS = 120
_LIBRARY = "native.so"
_CHECKSUM = "checksum"


class _NoCompiler(OSError):
    """The compiler did not run to its end, as it would not in any other folder."""


def load() -> ctypes.CDLL:
    """Loads the library, building it unless it is cached. Raises an `OSError` that says why not."""
    try:
        compiler = shlex.split(os.environ.get("CC") or "cc")
    except ValueError as error:
        raise OSError(f"CC is not a valid command ({error})") from None
    try:
        return ctypes.CDLL(str(_cached(compiler)))
    except _NoCompiler:
        raise
    except OSError:  # The cache may be read-only or full, or no code may be run from it.
        with tempfile.TemporaryDirectory(prefix="jaxbuf-", ignore_cleanup_errors=True) as folder:
            return ctypes.CDLL(str(_build(compiler, pathlib.Path(folder))))


def arguments() -> list[str]:
    """Returns all that the compiler is given, but for the name of its output."""
    sources = sorted(_HERE.rglob("*.c"))
    return [*_FLAGS, f"-I{jax.ffi.include_dir()}", *map(str, sources), "-ldl"]


def _cached(compiler: list[str]) -> pathlib.Path:
    """Returns a whole library in the cache, which it builds if there is none.

    Other processes, perhaps on other machines, may have any library there mapped. So none is ever
    replaced: each has a folder, which a rename cannot overwrite, and a damaged one is passed over.
    """
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = pathlib.Path(home, "jaxbuf").absolute()
    digest = _digest(compiler)
    for attempt in itertools.count():
        folder = cache / f"native-{digest}-{attempt}"
        if not os.path.lexists(folder):
            break
        if _is_whole(folder):
            return folder / _LIBRARY
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        draft = pathlib.Path(scratch, "draft")
        draft.mkdir()
        _build(compiler, draft)
        with contextlib.suppress(OSError):  # Another process was first.
            draft.rename(folder)
    if not _is_whole(folder):
        raise OSError(f"{folder} cannot be written")
    return folder / _LIBRARY


def _digest(compiler: list[str]) -> str:
    """Returns a name for everything that the library depends on."""
    xla_header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = b"".join(path.read_bytes() for path in (*sorted(_HERE.rglob("*.[ch]")), xla_header))
    system = repr((compiler, _FLAGS, platform.system(), platform.machine(), platform.libc_ver()))
    return hashlib.sha256(text + system.encode()).hexdigest()[:16]


def _checksum(folder: pathlib.Path) -> bytes:
    return xxhash.xxh3_64_hexdigest((folder / _LIBRARY).read_bytes()).encode()


def _is_whole(folder: pathlib.Path) -> bool:
    """Returns whether a library is as it was built. Loading a damaged one can crash."""
    try:
        return _checksum(folder) == (folder / _CHECKSUM).read_bytes()
    except OSError:
        return False


def _build(compiler: list[str], folder: pathlib.Path) -> pathlib.Path:
    """Writes the library and its checksum into a folder, and returns the library's path."""
    command = [*compiler, *arguments(), "-o", str(folder / _LIBRARY)]
    try:
        result = subprocess.run(
            command, capture_output=True, check=False, timeout=_PATIENCE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _NoCompiler(
            f"the C compiler {compiler[0]!r} did not run ({error}). Install one, or set CC"
        ) from None
    if result.returncode:
        said = " ".join(result.stderr.decode(errors="replace").split())
        raise OSError(f"{compiler[0]!r} failed to build it: {said or result.returncode!s:.300}")
    (folder / _CHECKSUM).write_bytes(_checksum(folder))
    return folder / _LIBRARY
