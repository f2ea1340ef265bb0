"""The other shards of a buffer, as one shard sees them. Only bookkeeping passes between them."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla


@dataclasses.dataclass(frozen=True)
class Collectives:
    """Combines values over `count` shards along the mesh `axes`. By default there is one shard."""

    axes: tuple[str, ...] = ()
    count: int = 1

    def number(self) -> Array:
        """Returns the number of this shard."""
        return lax.axis_index(self.axes) if self.axes else jnp.int32(0)

    def sum(self, value: Array) -> Array:
        return lax.psum(value, self.axes) if self.axes else value

    def max(self, value: Array) -> Array:
        return lax.pmax(value, self.axes) if self.axes else value

    def each(self, value: Array) -> Array:
        """Returns every shard's `value`, on a new first axis."""
        if not self.axes:
            return value[None]
        mine = _xla.iota(self.count) == self.number().astype(np.int32)
        return self.sum(_xla.where_rows(mine, jnp.broadcast_to(value, (self.count, *value.shape))))
