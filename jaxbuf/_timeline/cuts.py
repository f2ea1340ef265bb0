"""Keeps track of where each stream's starts pass from one episode to the next."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxbuf import _xla
from jaxbuf._arrays.fifo import Fifo
from jaxbuf._timeline.starts import StartsChange


@struct.dataclass
class EpisodeCuts:
    """Lists each stream's *cuts*: the ranks, above 0, of starts that are first in their episode.

    Ranks move down whenever a start expires. So the queue holds each cut plus `origin`, which
    counts the stream's expired starts and may wrap around. That sum never changes.
    """

    queue: Fifo
    origin: Array

    def advance(self, change: StartsChange) -> "EpisodeCuts":
        """Returns the cuts after a write."""
        streams = change.streams
        origins = self.origin + change.gone
        origin = streams.take(origins)[None]
        admitted = change.admitted().mask
        assert admitted is not None
        _, expired = self.queue.oldest(streams, change.depth, lambda cut: cut - origin <= 0)
        kept = streams.take(change.count) - _xla.total(admitted, 0)
        rank = kept[None] + _xla.sum_before(admitted)
        new_episode = admitted & change.new_episode() & (rank > 0)
        queue = self.queue.advance(streams, _xla.total(expired, 0), origin + rank, new_episode)
        return EpisodeCuts(queue, origins)

    def count(self, starts: Array) -> Array:
        """Returns how many of each stream's episodes have a start, given its number of `starts`."""
        return self.queue.count + (starts > 0).astype(np.int32)

    def ranks(self, starts: Array, stream: Array, episode: Array) -> tuple[Array, Array]:
        """Returns the first rank and the number of starts of some episodes.

        `starts` is each stream's number of valid starts, and `episode` is 0 for a stream's oldest.
        """

        def cut(number: Array) -> Array:
            return self.queue.at(stream, number) - _xla.take(self.origin, stream)

        begin = jnp.where(episode > 0, cut(episode - 1), 0)
        newest = episode == _xla.take(self.queue.count, stream)
        return begin, jnp.where(newest, _xla.take(starts, stream), cut(episode)) - begin
