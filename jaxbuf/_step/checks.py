"""Checks of the arguments that configure a buffer and its parts."""

import math
import numbers
import operator
from collections.abc import Hashable
from typing import Any


def integer(name: str, value: Any, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
    """Returns `value` as a Python int within the limits."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        fix = f" Write int({value!r})." if isinstance(value, float) else ""
        raise TypeError(
            f"{name} must be a Python integer, known before tracing; got {value!r}.{fix}"
        ) from None
    if not minimum <= number <= maximum:
        raise ValueError(f"{name} must be between {minimum} and {maximum:,}; got {number:,}.")
    return number


def real(name: str, value: Any, minimum: float = 0.0, maximum: float = math.inf) -> float:
    """Returns `value` as a finite Python float within the limits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, known before tracing; got {value!r}.")
    if not (math.isfinite(value) and minimum <= float(value) <= maximum):
        raise ValueError(f"{name} must be finite, from {minimum} to {maximum}; got {value!r}.")
    return float(value)


def one_of(name: str, value: Any, *choices: Any) -> None:
    """Raises a `ValueError` unless `value` is one of the `choices`."""
    if not isinstance(value, Hashable) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def leaf_path(name: str, value: Any) -> tuple[str, ...]:
    """Returns a leaf's name, given as a key or a tuple of keys, as a path of strings."""
    keys = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(key, str | int) for key in keys):
        raise TypeError(f"{name} names a leaf by a key or a tuple of keys; got {value!r}.")
    return tuple(map(str, keys))


def leaf_paths(name: str, value: Any) -> tuple[tuple[str, ...], ...]:
    """Returns a list of leaves' names, or a single key, as sorted paths."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset):
        raise TypeError(f"{name} lists leaves, such as ('state',); got {value!r}.")
    return tuple(sorted({leaf_path(name, x) for x in names}))


def settle(config: object, **fields: Any) -> None:
    """Stores checked values on a frozen dataclass, from its `__post_init__`."""
    for name, value in fields.items():
        object.__setattr__(config, name, value)


def own_class(config: object, protocol: type) -> Any:
    """Returns the class of `config` that implements `protocol`, not a user's subclass of it."""
    return next(kind for kind in type(config).__mro__ if protocol in kind.__bases__)


def batch_shape(name: str, value: Any) -> tuple[int, ...]:
    """Returns a batch size, or a sequence of sizes, as a shape."""
    sizes = value if isinstance(value, tuple | list) and value else (value,)
    return tuple([integer(name, size) for size in sizes])
