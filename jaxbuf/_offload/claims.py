"""Claims: who may free which stores."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxbuf import _xla
from jaxbuf._offload import handles
from jaxbuf._offload.host import registry


@dataclasses.dataclass(frozen=True)
class StoreClaim:
    """Implements `Claim`."""

    versions: Mapping[int, int]
    """The name and the version of each store that the state had."""
    families: frozenset[int]
    """The families in which later stores are made."""
    most_lanes: float = math.inf
    """It spares the later stores that were made among more lanes of a `vmap` than this."""

    @classmethod
    def of(cls, own: np.ndarray, families: frozenset[int] = frozenset()) -> "StoreClaim":
        """Returns the claim on the stores that some handles name, and on those of `families`."""
        named = (handle for handle in handles.each(own) if not handles.is_blank(handle))
        return cls({handles.name(handle): handles.number(handle) for handle in named}, families)

    def close(self) -> None:
        registry.close(self.versions.keys() | self._made())

    def close_made(self) -> None:
        registry.close(self._made())

    def is_current(self) -> bool:
        return all(registry.version(name) == version for name, version in self.versions.items())

    def _made(self) -> set[int]:
        if not self.families:
            return set()
        _wait_for_programs()
        return registry.names(self.families, self.most_lanes) - self.versions.keys()


def _wait_for_programs() -> None:
    """Waits for the programs that were started before, since one may be about to make a store.

    Their results are not at hand. But each device runs the programs of one thread in order.
    """
    if _xla.tracing():
        return
    tokens: list[Any] = [np.int32(0)]  # Under the caller's mesh, one program runs on all of it.
    if jax.sharding.get_abstract_mesh().empty:
        tokens = [jax.device_put(np.int32(0), device) for device in jax.local_devices()]
    jax.block_until_ready([_trivial_program(token) for token in tokens])


@_xla.jit
def _trivial_program(token: jax.Array) -> jax.Array:
    return ~token
