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
    """One item is `length` consecutive rows of one stream: `batch.data` is `[B, length, ...]`.

    R2D2 (Kapturowski et al. 2019) uses `Slices(80, stride=40, pad=True)`, and DreamerV3 (Hafner
    et al. 2023) `Slices(64, cross_episodes=True)`.

    Args:
        length: The rows in an item. A closing row counts.
        stride: Starts are every `stride`-th row, from the episode's first, or from the stream's
            when crossing episodes.
        cross_episodes: Ignore episode boundaries. By default an item lies in one episode,
            finished or still running.
        pad: Also admit the starts whose episode ended early, and mask the rest of the item.
            Inside episodes a stride above 1 needs an explicit choice.
        stack: Leaves to return as frame stacks; see `Stack`.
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
                f"With stride={stride}, most episodes' last steps are in no whole slice. Pass "
                "pad=True to keep them in padded slices, or pad=False to skip them."
            )
        checks.settle(self, length=length, stride=stride, stack=freeze_stacks(self.stack))

    def _shape(self) -> ItemShape:
        length, stride = self.length, self.stride
        rule = EpisodeRule(self._starts, self._waiting, fewest_rows=1 if self.pad else length)
        spacing, episodes = -(-length // stride), None if self.cross_episodes else rule
        return ItemShape(lookback(self.stack), length, stride, length, spacing, episodes)

    def _starts(self, episode: EpisodeSoFar) -> Array:
        steps = episode.rows - episode.closed.astype(np.int32)
        candidates = jnp.clip(episode.rows - (self.length - 1), 0, steps)
        if self.pad:
            candidates = jnp.where(episode.ended, steps, candidates)
        return _xla.quotient(candidates + (self.stride - 1), self.stride)

    def _waiting(self, rows: int) -> int:
        return -(-(self.length - 1 if self.pad else min(rows, self.length - 1)) // self.stride)

    def _covered(self, reader: ItemReader) -> Array:
        return until_episode_end(reader, self.length) if self.pad else super()._covered(reader)

    def _describe(self) -> dict[str, Any]:
        flags = {"cross_episodes": bool(self.cross_episodes), "pad": bool(self.pad)}
        return super()._describe() | flags
