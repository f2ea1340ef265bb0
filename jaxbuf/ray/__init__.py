"""Lets Ray actors on any machine add to a `ReplayBuffer` in the learner's process.

`docs/maintainers/ray.md` describes the messages, and why each step arrives exactly once.
"""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError(
        "jaxbuf.ray needs the extra jaxbuf[ray]. Run `pip install ray`.", name="ray"
    )

from jaxbuf.ray._hub import Hub
from jaxbuf.ray._writer import RemoteWriter

__all__ = ["Hub", "RemoteWriter"]
