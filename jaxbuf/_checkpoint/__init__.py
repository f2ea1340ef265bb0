"""Checkpoints: their format, their conversion to and from a state, and the link to Orbax.

A checkpoint is a folder with a *manifest*, `jaxbuf.json`, and a subfolder for each shard. A shard's
parsed `index.json` is its *listing*, and the record of one file in a listing is that file's
*description*. A state with the leading axes of `vmap` or `pmap` holds one buffer for each *lane*,
and every lane has shards of its own.
"""

import importlib
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

from jaxbuf import _interrupts
from jaxbuf._checkpoint import orbax_failure

_ORBAX = "orbax.checkpoint"
_LOADERS_OF_ONE_MODULE = (
    importlib.machinery.SourceFileLoader,
    importlib.machinery.SourcelessFileLoader,
)


def orbax_module() -> ModuleType:
    """Imports the module that registers jaxbuf's handlers. Orbax takes seconds to import.

    If the installed Orbax does not fit that module, this returns a stand-in whose saves raise.
    """
    with _interrupts.Deferred():
        if orbax_failure.at_import is None:
            try:
                return importlib.import_module("jaxbuf._checkpoint.orbax")
            except Exception as error:  # It may be running inside the user's own import of Orbax.
                orbax_failure.at_import = error
        return importlib.import_module("jaxbuf._checkpoint.orbax_stand_in")


class _AfterOrbax:
    """An import hook that registers jaxbuf's handlers once the user imports Orbax.

    Without the handlers, Orbax cannot load the other items of a step that also holds a buffer.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _ORBAX:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, _LOADERS_OF_ONE_MODULE):
            return None  # Changing a shared loader, such as a zip file's, would affect others.
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            orbax_module()

        loader.exec_module = execute_and_register
        return spec


def register_with_orbax() -> None:
    """Registers jaxbuf's handlers now if Orbax is imported, and otherwise as soon as it is."""
    if _ORBAX in sys.modules:
        orbax_module()
    else:
        sys.meta_path.insert(0, _AfterOrbax())
