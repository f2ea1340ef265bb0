"""The starts of a view whose items lie within episodes. Each stream queues their slots."""

import jax.numpy as jnp
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._arrays.fifo import Fifo
from jaxbuf._arrays.geometry import Geometry, Rows
from jaxbuf._timeline.ring import Placement, Ring, lacking_frames
from jaxbuf._timeline.starts import (
    EpisodeSoFar,
    ItemShape,
    StartsChange,
    ValidStarts,
    first_step_with,
)


class EpisodeStarts:
    """Keeps the slots of the valid starts in a `Fifo`.

    The view's rule says how many starts each episode has so far, and each new start joins the
    queue.
    """

    def __init__(self, geometry: Geometry, item: ItemShape) -> None:
        assert item.episodes is not None
        self.geometry = geometry
        self.item = item
        self.rule = item.episodes

    def empty(self) -> Fifo:
        return Fifo.empty(self.geometry)

    def cleared(self, state: Fifo) -> Fifo:
        return state.cleared()

    def valid(self, state: Fifo, ring: Ring) -> ValidStarts:
        return ValidStarts(state.count, state.at, often_level=False)

    def advance(self, state: Fifo, ring: Ring, placed: Placement) -> tuple[Fifo, StartsChange]:
        """Returns the starts after the write that has led to `ring`, and how they changed."""
        geometry = self.geometry
        streams = placed.streams
        stream = streams.grid(1)
        ring = ring.of(streams)
        max_age = ring.size - lacking_frames(geometry, ring, self.item.lookback, streams)
        depth = placed.limit + self.item.lookback  # At most so many starts can have expired.
        old_cursor = geometry.back(ring.cursor, placed.count)
        limit = (max_age - placed.count)[None]
        slot, lost = state.oldest(
            streams, depth, lambda slot: geometry.age(old_cursor[None], slot) > limit
        )
        expired = Rows(stream, slot, lost)

        # A new start is not kept if the same write has already overwritten a row that it needs.
        offset, arrived, first = self._arrivals(ring, placed)
        age = placed.count[None] - offset
        kept = arrived & (age <= max_age[None])
        admitted = Rows(stream, geometry.back(ring.cursor[None], age), kept)
        after = state.advance(streams, _xla.total(lost, 0), admitted.slot, kept)
        gone = state.count - after.count + streams.spread(_xla.total(arrived, 0))
        # Without stacked frames, a start expires only when its own row is overwritten.
        expired_rows = (lambda: expired) if self.item.lookback else None

        def due() -> Array:
            return first_step_with(offset, self._newest_after_each(placed))

        return after, StartsChange(
            streams, after.count, gone, lambda: admitted, expired_rows, lambda: first, due, depth
        )

    def _newest(self, begin: Array, episode: EpisodeSoFar) -> Array:
        """Returns the offset of the newest start of episodes whose first rows are at `begin`.

        For an episode without a start it returns `begin - 1`.
        """
        return begin + jnp.maximum((self.rule.count(episode) - 1) * self.item.stride, -1)

    def _newest_after_each(self, placed: Placement) -> Array:
        """Returns for each new step the newest start of its episode, just after that step."""
        rows = placed.offset + placed.rows - placed.begin
        ended = placed.ended
        so_far = EpisodeSoFar(rows, ended, placed.terminated, ended & placed.closes)
        return self._newest(placed.begin, so_far)

    def _arrivals(self, ring: Ring, placed: Placement) -> tuple[Array, Array, Array]:
        """Returns candidate rows, a mask of the new starts, and a mask of episodes' first rows.

        The candidates are offsets from the old cursor. First come rows that the running episode had
        already stored, and then the new steps.
        """
        rule = self.rule
        stride = self.item.stride

        def running(rows: Array) -> EpisodeSoFar:
            no = jnp.zeros(rows.shape, bool)
            return EpisodeSoFar(rows, ended=no, terminated=no, closed=no)

        # For each step, find the newest start that its episode has when this write is over. It is
        # known at the episode's last step. Later episodes have later ones, so a running minimum
        # from the end carries it back to the other steps.
        still_running = self._newest(placed.count - ring.open_rows, running(ring.open_rows))
        newest = jnp.where(placed.ended, self._newest_after_each(placed), still_running[None])
        newest = newest if len(newest) == 1 else lax.cummin(newest, reverse=True)

        waiting = _xla.iota(max(1, rule.waiting(placed.limit)))[:, None]
        position = (rule.count(running(-placed.begin[0]))[None] + waiting) * stride
        offset = position + placed.begin[:1]
        arrived = (offset < 0) & (offset <= newest[:1])
        first = position == 0
        if placed.limit >= rule.fewest_rows:
            position = placed.offset - placed.begin
            on_stride = _xla.quotient(position, stride) * stride == position
            fresh = (placed.rows > 0) & on_stride & (placed.offset <= newest)
            offset = jnp.concatenate([offset, placed.offset])
            arrived = jnp.concatenate([arrived, fresh])
            first = jnp.concatenate([first, position == 0])
        return offset, arrived, first
