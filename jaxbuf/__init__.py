"""jaxbuf is a replay buffer for JAX that works inside `jit` and can outgrow the device.

Start with `Buffer` for a compiled training loop, or with `ReplayBuffer` for a loop in plain Python.
Both take a view (what one sampled item is), a sampler (which items are drawn) and a storage
(whether the steps live on the device, in host memory or on disk).
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from jaxbuf import _checkpoint, datasets
from jaxbuf._batch import Batch, Draw, Index, Memory, Transition
from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint.opening import open
from jaxbuf._mix import mix
from jaxbuf._offload import Disk, Host
from jaxbuf._samplers.online import Online
from jaxbuf._samplers.prioritized import Prioritized
from jaxbuf._samplers.uniform import Uniform
from jaxbuf._samplers.without_replacement import WithoutReplacement
from jaxbuf._state import State
from jaxbuf._stateful.replay_buffer import ReplayBuffer
from jaxbuf._stateful.writers import Writer
from jaxbuf._storage.device import Device
from jaxbuf._views.episodes import Episodes
from jaxbuf._views.slices import Slices
from jaxbuf._views.stack import Stack
from jaxbuf._views.steps import Steps
from jaxbuf._views.transitions import Transitions
from jaxbuf._views.windows import Windows

if TYPE_CHECKING:
    from jaxbuf import gymnasium as gymnasium
    from jaxbuf import ray as ray
    from jaxbuf._checkpoint.orbax import RestoreArgs, SaveArgs, restore, save

__version__ = "0.3.0"
__all__ = [
    "Batch",
    "Buffer",
    "Device",
    "Disk",
    "Draw",
    "Episodes",
    "Host",
    "Index",
    "Memory",
    "Online",
    "Prioritized",
    "ReplayBuffer",
    "RestoreArgs",
    "SaveArgs",
    "Slices",
    "Stack",
    "State",
    "Steps",
    "Transition",
    "Transitions",
    "Uniform",
    "Windows",
    "WithoutReplacement",
    "Writer",
    "datasets",
    "mix",
    "open",
    "restore",
    "save",
]


def __getattr__(name: str) -> Any:
    # Orbax takes seconds to import, so these load on first use.
    if name in ("RestoreArgs", "SaveArgs", "restore", "save"):
        return getattr(_checkpoint.orbax_module(), name)
    if name in ("gymnasium", "ray"):  # They need extras.
        return importlib.import_module(f"jaxbuf.{name}")
    raise AttributeError(f"module 'jaxbuf' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


_checkpoint.register_with_orbax()
# Pickles from release 0.2.0 look for `Host` and `Disk` under this old module name.
sys.modules["jaxbuf._storage.offload"] = sys.modules[Disk.__module__]
