"""The view of fixed-length sequences."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._step import checks
from jaxbuf._timeline.starts import EpisodeRule, EpisodeSoFar, ItemShape
from jaxbuf._views.base import MAX_LENGTH, View, until_episode_end
from jaxbuf._views.reader import ItemReader
from jaxbuf._views.stack import freeze_stacks, lookback


@dataclasses.dataclass(frozen=True)
class Slices(View):
    """A view in which each item is `length` consecutive rows of one stream.

    The leaves of `batch.data` have the shape `[B, length, ...]`. R2D2 (Kapturowski et al. 2019)
    uses `Slices(80, stride=40, pad=True)`, and DreamerV3 (Hafner et al. 2023) uses
    `Slices(65, cross_episodes=True)`.

    Args:
        length: The number of rows in a slice. A closing row counts as one of them.
        stride: A slice can start at every `stride`-th row. The rows are counted from the first of
            the episode, or with `cross_episodes` from the first of the stream.
        cross_episodes: Whether a slice may run from one episode into the next. By default each
            slice lies within one episode, which may be finished or still running.
        pad: Whether a slice may start so late that its episode ends before the slice does. The rest
            of such a slice is zeros, and is masked. The default is no padding. If `stride` is above
            1 and slices stay within episodes, you must choose `True` or `False`, because `False`
            then skips the last steps of most episodes.
        stack: The leaves to return as frame stacks, such as `{"obs": 4}`. See `Stack`.

    Raises:
        ValueError: `pad=True` is combined with `cross_episodes=True`, or `pad` is left out where it
            must be chosen.
    """

    length: int
    _: dataclasses.KW_ONLY
    stride: int = 1
    cross_episodes: bool = False
    pad: bool | None = None
    stack: Any = None

    def __post_init__(self) -> None:
        length = checks.integer("Slices' length", self.length, maximum=MAX_LENGTH)
        stride = checks.integer("Slices' stride", self.stride, maximum=MAX_LENGTH)
        checks.one_of("Slices' cross_episodes", self.cross_episodes, False, True)
        checks.one_of("Slices' pad", self.pad, None, False, True)
        if self.pad and self.cross_episodes:
            raise ValueError(
                "Slices with cross_episodes=True never end early, so pad=True has nothing to pad. "
                "Drop one of the two."
            )
        if self.pad is None and stride > 1 and not self.cross_episodes:
            raise ValueError(
                f"With stride={stride}, the last steps of most episodes do not fill a whole slice. "
                "Pass pad=True to keep them in padded slices, or pad=False to skip them."
            )
        checks.settle(self, length=length, stride=stride, stack=freeze_stacks(self.stack))

    def _shape(self) -> ItemShape:
        length = self.length
        stride = self.stride
        rule = EpisodeRule(self._starts, self._waiting, fewest_rows=1 if self.pad else length)
        spacing = -(-length // stride)  # This division rounds up.
        episodes = None if self.cross_episodes else rule
        return ItemShape(lookback(self.stack), length, stride, length, spacing, episodes)

    def _starts(self, episode: EpisodeSoFar) -> Array:
        """Counts the slices that each episode has so far. It is the view's `EpisodeRule.count`."""
        steps = episode.rows - episode.closed.astype(np.int32)
        candidates = jnp.clip(episode.rows - (self.length - 1), 0, steps)
        if self.pad:
            candidates = jnp.where(episode.ended, steps, candidates)
        return _xla.quotient(candidates + (self.stride - 1), self.stride)

    def _waiting(self, rows: int) -> int:
        """Returns the most stored rows that can become starts when `rows` more are written."""
        candidates = self.length - 1 if self.pad else min(rows, self.length - 1)
        return -(-candidates // self.stride)

    def _covered(self, reader: ItemReader) -> Array:
        return until_episode_end(reader, self.length) if self.pad else super()._covered(reader)

    def _describe(self) -> dict[str, Any]:
        flags = {"cross_episodes": bool(self.cross_episodes), "pad": bool(self.pad)}
        return super()._describe() | flags
