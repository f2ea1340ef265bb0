"""Runs on the CPU the code that an accelerator would get."""

import functools

import jax

from jaxbuf import _xla
from jaxbuf._offload.host import registry
from jaxbuf._offload.native import library
from jaxbuf._offload.program import transfer
from jaxbuf._runtime import core
from tests.support import devices


def pretend(platform, monkeypatch):
    """From here on, buffers share no program with earlier ones, and leave none behind."""
    monkeypatch.setattr(devices, "trainer", devices.trainer.__wrapped__)
    monkeypatch.setattr(core, "_programs", functools.cache(core._programs.__wrapped__))
    if platform != "cpu":
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *, cpu, default: default())
        monkeypatch.setattr(_xla, "tiled", lambda: platform == "tpu")
        monkeypatch.setattr(transfer, "SMALL_BYTES", 0)
    if platform in ("gpu", "tpu"):  # "cuda" is for the stand-in driver, which needs the library.
        monkeypatch.setattr(library, "get", lambda: None)
        monkeypatch.setattr(registry, "_blank_names", {})
