"""Turns a position among the starts of all streams into a stream and a rank."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla

_WAYS = 16


class Lineup:
    """Lines up `count[stream]` ranks of each stream, one stream after the other: `total` in all."""

    def __init__(self, count: Array, often_level: bool = False) -> None:
        self._count, self._often_level = count, often_level
        self.total, self._uneven = _xla.reduce_together(
            (lax.add, count), (lax.bitwise_or, count ^ count[0])
        )

    def locate(self, position: Array) -> tuple[Array, Array]:
        """Returns the stream and the rank at each position."""
        count = self._count
        if len(count) == 1:
            return jnp.zeros_like(position), position

        def level() -> tuple[Array, Array]:
            stream = _xla.quotient(position, jnp.maximum(count[0], 1))
            return stream, position - stream * count[0]

        def search() -> tuple[Array, Array]:
            begins = _xla.sum_before(count)
            stream = _last_at_most(begins, position.reshape(-1)).reshape(position.shape)
            return stream, position - _xla.take(begins, stream)

        if not self._often_level:
            return search()
        return lax.platform_dependent(
            cpu=lambda: lax.cond(_xla.everywhere(self._uneven == 0), level, search),
            default=search,
        )


def _last_at_most(ascending: Array, values: Array) -> Array:
    """Finds for each value the last place in `ascending`, which begins with 0, that is no larger.

    It compares with up to 16 entries at a time, which takes few operations and no loop.
    """
    if len(ascending) <= _WAYS:
        return _xla.total(ascending[1:, None] <= values[None], 0)
    beyond = np.int32(np.iinfo(np.int32).max)
    groups = lax.pad(ascending, beyond, [(0, -len(ascending) % _WAYS, 0)]).reshape(-1, _WAYS)
    group = _last_at_most(groups[:, 0], values)
    return group * _WAYS + _xla.total(_xla.take(groups, group) <= values[:, None], 1) - 1
