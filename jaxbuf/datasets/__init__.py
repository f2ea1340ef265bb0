"""Functions that load offline datasets, and jaxbuf's own checkpoints, into a buffer."""

from jaxbuf.datasets._checkpoint import load_checkpoint
from jaxbuf.datasets._dreamer import load_dreamer
from jaxbuf.datasets._episode_files import load_episode_files
from jaxbuf.datasets._flat import load_arrays
from jaxbuf.datasets._iterable import load_episodes
from jaxbuf.datasets._lerobot import load_lerobot
from jaxbuf.datasets._minari import load_minari
from jaxbuf.datasets._vault import load_vault

__all__ = [
    "load_arrays",
    "load_checkpoint",
    "load_dreamer",
    "load_episode_files",
    "load_episodes",
    "load_lerobot",
    "load_minari",
    "load_vault",
]
