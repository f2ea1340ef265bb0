"""Warns of input that is valid, but seldom what the caller meant."""

import inspect
import os
import traceback
import warnings

import jax

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(jax.__file__) + os.sep,
)


def warn(message: str) -> None:
    """Issues a warning at the user's own line, however deep within jaxbuf and JAX it arises."""
    level = 1
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            break
        level += 1
    warnings.warn(message, stacklevel=level)
