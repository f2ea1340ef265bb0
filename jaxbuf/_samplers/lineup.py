"""Turns a position among the starts of all streams into a stream and a rank."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla

_WAYS = 16


class Lineup:
    """Numbers the starts of all streams from 0 to `total - 1`, one stream after the other.

    Each stream has `count[stream]` starts. With `often_level`, the streams usually have equal
    counts, and a CPU then finds a position's stream by one division.
    """

    def __init__(self, count: Array, often_level: bool = False) -> None:
        self._count = count
        self._often_level = often_level

        def on_cpu() -> tuple[Array, Array, Array]:
            total, uneven = _xla.reduce_together(
                (lax.add, count), (lax.bitwise_or, count ^ count[0])
            )
            return total, uneven, count

        def on_accelerator() -> tuple[Array, Array, Array]:
            ends = lax.optimization_barrier(_xla.running_total(count))
            return ends[-1], jnp.zeros_like(ends[-1]), ends

        # Only a CPU uses `_uneven`, which is 0 if all counts are equal. Only an accelerator uses
        # `_ends`, the position after each stream's last. The other platform returns a placeholder.
        self.total, self._uneven, self._ends = _xla.choose(cpu=on_cpu, accelerator=on_accelerator)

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

        def on_cpu() -> tuple[Array, Array]:
            if not self._often_level:
                return search()
            return lax.cond(_xla.everywhere(self._uneven == 0), level, search)

        def bisect() -> tuple[Array, Array]:  # It has no reduction, so it fuses with its users.
            stream = jnp.zeros_like(position)
            for bit in reversed(range((len(count) - 1).bit_length())):
                past = _xla.take(self._ends, stream + ((1 << bit) - 1)) <= position
                stream += past.astype(np.int32) << bit
            stream = jnp.minimum(stream, len(count) - 1)
            return stream, position - _xla.take(self._ends - count, stream)

        return _xla.choose(cpu=on_cpu, accelerator=bisect)


def _last_at_most(ascending: Array, values: Array) -> Array:
    """Finds for each value the position of the last element of `ascending` that is no larger.

    `ascending` begins with 0. The search compares with up to 16 elements at a time, which takes few
    operations and no loop.
    """
    if len(ascending) <= _WAYS:
        return _xla.total(ascending[1:, None] <= values[None], 0)
    beyond = np.int32(np.iinfo(np.int32).max)
    groups = lax.pad(ascending, beyond, [(0, -len(ascending) % _WAYS, 0)]).reshape(-1, _WAYS)
    group = _last_at_most(groups[:, 0], values)
    return group * _WAYS + _xla.total(_xla.take(groups, group) <= values[:, None], 1) - 1
