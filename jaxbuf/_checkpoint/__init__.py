"""Checkpoints: the format, its conversion to and from a state, and Orbax."""

import importlib
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

from jaxbuf import _interrupts

_ORBAX = "orbax.checkpoint"


def orbax_module() -> ModuleType:
    """Imports the module that registers jaxbuf's handlers. Orbax takes seconds to import."""
    with _interrupts.Deferred():
        return importlib.import_module("jaxbuf._checkpoint.orbax")


class _AfterOrbax:
    """Registers the handlers once the user imports Orbax.

    Without them, Orbax cannot load the other items of a step that also holds a buffer.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == _ORBAX and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), orbax_module())
        return spec


def register_with_orbax() -> None:
    if _ORBAX in sys.modules:
        orbax_module()
    else:
        sys.meta_path.insert(0, _AfterOrbax())
