"""Reads other projects' datasets into a buffer."""

from jaxbuf.datasets._dreamer import load_dreamer
from jaxbuf.datasets._minari import load_minari
from jaxbuf.datasets._vault import load_vault

__all__ = ["load_dreamer", "load_minari", "load_vault"]
