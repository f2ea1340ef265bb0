"""Compiles the C files on first use, against the installed jaxlib, into the user's cache.

XLA refuses a handler that was built for a later jaxlib than its own, so no one binary would serve
every supported JAX. Building here also keeps the wheel pure.
"""

import ctypes
import hashlib
import os
import pathlib
import platform
import shlex
import subprocess
import tempfile

import jax

_HERE = pathlib.Path(__file__).parent
_FLAGS = ("-O3", "-std=gnu11", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden")
_PATIENCE_SECONDS = 120


def load() -> ctypes.CDLL:
    """Loads the library, building it unless it is cached. Raises an `OSError` that says why not."""
    include = pathlib.Path(jax.ffi.include_dir())
    try:
        command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    except ValueError as error:
        raise OSError(f"CC is no command ({error})") from None
    sources = sorted(_HERE.rglob("*.c"))
    headers = [*sorted(_HERE.rglob("*.h")), include / "xla/ffi/api/c_api.h"]
    text = b"".join(path.read_bytes() for path in (*sources, *headers))
    system = repr((command, platform.system(), platform.machine(), platform.libc_ver()))
    digest = hashlib.sha256(text + system.encode()).hexdigest()[:16]
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = pathlib.Path(cache, "jaxbuf", f"reader-{digest}.so").absolute()
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        _build([*command, f"-I{include}", *map(str, sources), "-ldl"], path)
        return ctypes.CDLL(str(path))


def _build(command: list[str], path: pathlib.Path) -> None:
    """Compiles the library to `path` atomically, so any number of processes may build at once."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=path.parent)
    except OSError as error:
        raise OSError(
            f"its cache {path.parent} cannot be written ({error.strerror}). Set XDG_CACHE_HOME to "
            "a folder that can"
        ) from None
    with scratch:
        draft = pathlib.Path(scratch.name, path.name)
        try:
            result = subprocess.run(
                [*command, "-o", draft], capture_output=True, check=False, timeout=_PATIENCE_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise OSError(
                f"the C compiler {command[0]!r} did not run ({error}). Install one, or set CC"
            ) from None
        if result.returncode:
            said = " ".join(result.stderr.decode(errors="replace").split())
            raise OSError(f"{command[0]!r} failed to build it: {said or result.returncode!s:.300}")
        with draft.open("rb") as file:
            os.fsync(file.fileno())  # Loading a library that a power cut left short can crash.
        draft.replace(path)
