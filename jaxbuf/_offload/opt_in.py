"""Decides, once in a process, whether programs for a CUDA card use the native handler."""

import concurrent.futures
import functools
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

import jax

from jaxbuf._offload.native import library

DRIVER = "libcuda.so.1"
MOST_PINNED_BYTES = 1 << 30
"""For each card."""
_deciding = threading.Lock()


def uses_cuda_handler(passes_trial: Callable[[], bool]) -> bool:
    """Returns whether `JAXBUF_CUDA` asks for the handler, and nothing speaks against it.

    If there is a card, it first calls `passes_trial` with that card as the default device.
    """
    with _deciding:
        return _decide(passes_trial)


@functools.cache
def _decide(passes_trial: Callable[[], bool]) -> bool:
    setting = os.environ.get("JAXBUF_CUDA", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"JAXBUF_CUDA must be 0, 1 or unset; got {setting!r}.")
    loaded = library.get() if setting == "1" else None
    if loaded is None:
        return False
    card = first_card()
    if card is None:
        return True  # Its programs can be compiled, but will not run in this process.
    objection = _objection(loaded, card, passes_trial)
    if objection:
        logging.getLogger("jaxbuf").warning(
            "JAXBUF_CUDA=1 is ignored, so Host and Disk use host callbacks instead of the CUDA "
            "handler: %s.",
            objection,
        )
    return not objection


def first_card() -> Any:
    """Returns the default device if that is a CUDA card, or else any such card, or None."""
    try:
        cards = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None
    default = jax.default_device.value
    return default if default in cards else cards[0]


def _objection(loaded: library.Library, card: Any, passes_trial: Callable[[], bool]) -> str | None:
    """Returns why the handler must not be used on a card, in one line."""
    if failure := loaded.slow.jaxbuf_load_driver(os.fsencode(DRIVER), MOST_PINNED_BYTES):
        return f"the CUDA driver cannot be loaded ({failure.decode(errors='replace')})"

    def on_the_card() -> bool:
        with jax.default_device(card):
            return passes_trial()

    # The caller is tracing a program. A new thread has none of its JAX contexts.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            passed = thread.submit(on_the_card).result()
        except Exception as error:
            return f"the handler's self-test failed ({' '.join(str(error).split()):.400})"
    return None if passed else "the handler gave wrong batches in its self-test"
