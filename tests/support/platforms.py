"""Runs on the CPU the code that an accelerator would get."""

import functools

import jax

from jaxbuf import _xla
from jaxbuf._chunks import handles, native
from jaxbuf._runtime import core
from jaxbuf._storage import transfer
from tests.support import devices


def pretend(platform, monkeypatch):
    """From here on, buffers share no program with earlier ones, and leave none behind."""
    monkeypatch.setattr(devices, "trainer", devices.trainer.__wrapped__)
    monkeypatch.setattr(core, "_programs", functools.cache(core._programs.__wrapped__))
    if platform != "cpu":
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *, cpu, default: default())
        monkeypatch.setattr(native, "library", lambda: None)
        monkeypatch.setattr(handles, "_blanks", {})
        monkeypatch.setattr(_xla, "tiled", lambda: platform == "tpu")
        monkeypatch.setattr(transfer, "SMALL_BYTES", 0)
