"""JAX's transfer guard, and a stand-in for the half of it that a CPU lacks.

On a CPU the guard refuses implicit uploads, but no reads: NumPy takes the array's memory through
the buffer protocol, and nothing is transferred. An accelerator's array refuses that protocol, and
is read through `ArrayImpl._value`, where the guard applies. `reads_refused` makes a CPU's arrays
do the same.
"""

import contextlib
import ctypes
import os
import sys

import jax
import numpy as np
import pytest
from jax._src.array import ArrayImpl
from jax._src.lib import guard_lib

import jaxbuf

PACKAGE = os.path.dirname(jaxbuf.__file__) + os.sep
_LIBRARIES = tuple(os.path.dirname(x.__file__) + os.sep for x in (jax, np))
_CALLBACKS = ("pure_callback_impl", "io_callback_impl")
"""These put a host callback's operands on the CPU, so reading them is no transfer anywhere."""
_BUFFER_PROCEDURES = 20
"""The place of `tp_as_buffer` in CPython's `PyTypeObject`, counted in pointers."""
_DIRECTIONS = ("host_to_device", "device_to_device", "device_to_host")


class ImplicitRead(AssertionError):
    """A read that the guard would refuse on an accelerator. No handler in jaxbuf expects it."""


@contextlib.contextmanager
def guarded():
    """Disallows implicit transfers on all threads, and on a CPU also jaxbuf's implicit reads."""
    names = [f"jax_transfer_guard_{direction}" for direction in _DIRECTIONS]
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, "disallow")
        if jax.default_backend() == "cpu":
            stack.enter_context(reads_refused())
        yield


@contextlib.contextmanager
def reads_refused(by=PACKAGE):
    """Raises where code whose path begins with `by` reads an array outside `jax.device_get`.

    It raises again at its end, in case a thread or a handler has swallowed the error.
    """
    found = []

    def checked(read):
        def check(array):
            if place := _implicit_reader(by):
                found.append(place)
                raise ImplicitRead(f"{place} reads {array.aval} without jax.device_get.")
            return read(array)

        return check

    with pytest.MonkeyPatch.context() as patch, _no_buffer_protocol():
        patch.setattr(ArrayImpl, "_value", property(checked(ArrayImpl._value.fget)))
        patch.setattr(ArrayImpl, "copy_to_host_async", checked(ArrayImpl.copy_to_host_async))
        yield
    if found:
        raise ImplicitRead(f"These places read an array without jax.device_get: {found}")


def _implicit_reader(by):
    """Returns the file and the line that are reading now, or None if they may."""
    if guard_lib.thread_local_state().explicit_device_get:
        return None
    frames = [sys._getframe(2)]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    if any(frame.f_code.co_name in _CALLBACKS for frame in frames):
        return None
    caller = next((x for x in frames if not x.f_code.co_filename.startswith(_LIBRARIES)), None)
    if caller is None or not caller.f_code.co_filename.startswith(by):
        return None
    return f"{caller.f_code.co_filename}:{caller.f_lineno}"


@contextlib.contextmanager
def _no_buffer_protocol():
    """Blanks `bf_getbuffer`, the first of the array type's buffer procedures."""
    place = id(ArrayImpl) + _BUFFER_PROCEDURES * ctypes.sizeof(ctypes.c_void_p)
    slot = ctypes.c_void_p.from_address(ctypes.c_void_p.from_address(place).value)
    original = slot.value
    slot.value = None
    try:
        yield
    finally:
        slot.value = original
