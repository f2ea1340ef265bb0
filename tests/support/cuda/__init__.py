"""Runs the real handler for CUDA on the CPU, against a stand-in for NVIDIA's driver.

What passes here has not run on a card. `driver.c` says which of the driver's rules it enforces.
"""

import ctypes
import functools
import itertools
import os
import pathlib
import shlex
import subprocess

import jax

from jaxbuf._offload import opt_in
from jaxbuf._offload.native import build, library
from jaxbuf._offload.program import callback
from tests.support.disk_rig import SCRATCH
from tests.support.platforms import pretend

HERE = pathlib.Path(__file__).parent
SOURCES = pathlib.Path(build.__file__).parent / "cuda"
_NUMBERS = "generation has_rival failing_call error calls waits copies unpinned_copies pinned_bytes"
_NUMBERS += " cards downloaded uploaded uploaded_ahead copied_on_card"
_GENERATIONS = itertools.count(1)


class Controls(ctypes.Structure):
    """`stand_in.h` explains the fields."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _NUMBERS.split()),
        *((name, ctypes.c_char * 32) for name in ("failing", "skipped", "failed")),
        ("misuse", ctypes.c_char * 96),
    )

    def reset(self, new_cards=False):
        """Sets all counts to 0, and ends all faults."""
        generation = next(_GENERATIONS) if new_cards else self.generation
        fresh = Controls(generation, failing_call=-1, misuse=self.misuse)
        ctypes.memmove(ctypes.addressof(self), ctypes.addressof(fresh), ctypes.sizeof(self))
        return self


def compile_c(*arguments):
    command = [*shlex.split(os.environ.get("CC") or "cc"), f"-I{SOURCES}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@functools.cache
def _stand_in():
    path = SCRATCH / "stand-in.so"
    flags = ("-O1", "-shared", "-fPIC", "-pthread", f"-I{jax.ffi.include_dir()}")
    built = compile_c(*flags, HERE / "driver.c", HERE / "runtime.c", "-o", path)
    assert built.returncode == 0, built.stderr
    loaded = ctypes.CDLL(str(path))
    real = ctypes.cast(library.get().slow.jaxbuf_cuda_handler, ctypes.c_void_p)
    ctypes.c_void_p.in_dll(loaded, "real_handler").value = real.value
    handler = jax.ffi.pycapsule(loaded.stand_in_handler)
    jax.ffi.register_ffi_target(callback.CARD_TARGET, handler, platform="cpu")
    return loaded


def limit_pinned_memory(nbytes):
    assert not library.get().slow.jaxbuf_load_driver(os.fsencode(_stand_in()._name), nbytes)


def plug_in(monkeypatch, opted_in=True):
    """Makes every CPU device a new card, whose programs get an accelerator's forms."""
    limit_pinned_memory(opt_in.MOST_PINNED_BYTES)
    pretend("cuda", monkeypatch)
    monkeypatch.setattr(callback, "CARD_PLATFORM", "cpu")
    monkeypatch.setattr(opt_in, "DRIVER", _stand_in()._name)
    if opted_in:
        monkeypatch.setattr(opt_in, "uses_cuda_handler", lambda _: True)
    controls = Controls.in_dll(_stand_in(), "controls").reset(new_cards=True)
    controls.misuse = b""
    return controls
