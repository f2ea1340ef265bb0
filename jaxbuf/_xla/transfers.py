"""Keeps jaxbuf working under `jax.transfer_guard("disallow")`.

Reads from a device go through `jax.device_get`, and large uploads through `jax.device_put`. That
call takes tens of microseconds, far more than a compiled program needs to upload its own
arguments. So those uploads are declared with `explicit_transfers` instead.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")
_TO_DEVICE = jax.transfer_guard_host_to_device
_BETWEEN_DEVICES = jax.transfer_guard_device_to_device
_IMPLICIT_ONLY = ("log", "disallow")
"""The guard's levels that let explicit transfers pass. The stricter ones stay as they are."""
_UNCHANGED = contextlib.nullcontext()


def explicit_transfers(function: Callable[P, T]) -> Callable[P, T]:
    """Wraps `function` so that the guard lets it move values to devices, as `device_put` may.

    Reads from a device stay guarded. `function` may trace the user's code, but must not run it.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # Entering a context takes ten times as long as finding that there is no guard.
        if _TO_DEVICE.value is None and _BETWEEN_DEVICES.value is None:
            return function(*args, **kwargs)
        with _lifted(_TO_DEVICE), _lifted(_BETWEEN_DEVICES):
            return function(*args, **kwargs)

    return call


def _lifted(guard: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that switches a guard off, if it only objects to implicit transfers."""
    return guard("allow") if guard.value in _IMPLICIT_ONLY else _UNCHANGED


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles like `jax.jit`, but lets arguments come from the host or from another device."""
    return explicit_transfers(jax.jit(function, **options))


@explicit_transfers
def part(tree: T, key: Any) -> T:
    """Returns `leaf[key]` for each leaf.

    Outside jit, subscripting a JAX array uploads the key, which a transfer guard would refuse.
    """
    return jax.tree.map(lambda leaf: leaf[key], tree)
