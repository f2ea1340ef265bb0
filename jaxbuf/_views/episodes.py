"""The view of whole episodes."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxbuf._step import checks
from jaxbuf._timeline.ring import FIRST, LONG_EPISODE, has
from jaxbuf._timeline.starts import EpisodeRule, EpisodeSoFar, ItemShape
from jaxbuf._views.base import MAX_LENGTH, View, until_episode_end
from jaxbuf._views.reader import ItemReader
from jaxbuf._views.stack import freeze_stacks, lookback


@dataclasses.dataclass(frozen=True)
class Episodes(View):
    """A view in which each item is one finished episode.

    The leaves of `batch.data` have the shape `[B, max_length, ...]`. A shorter episode is padded
    with zeros, and `batch.mask` is false for the padding. An episode can no longer be sampled once
    its first row has been overwritten.

    Args:
        max_length: The number of rows in an item. A closing row counts as one of them. A longer
            episode is cut to its first `max_length` rows.
        stack: The leaves to return as frame stacks, such as `{"obs": 4}`. See `Stack`.
    """

    max_length: int
    _: dataclasses.KW_ONLY
    stack: Any = None

    def __post_init__(self) -> None:
        length = checks.integer("Episodes' max_length", self.max_length, maximum=MAX_LENGTH)
        checks.settle(self, max_length=length, stack=freeze_stacks(self.stack))

    def _shape(self) -> ItemShape:
        rule = EpisodeRule(_one_start, waiting=lambda rows: 1)
        length = self.max_length
        return ItemShape(lookback(self.stack), span=length, length=length, episodes=rule)

    def _is_start(self, reader: ItemReader) -> Array:
        return has(reader.marks(self.max_length)[:, 0], FIRST) & reader.finished

    def _covered(self, reader: ItemReader) -> Array:
        return until_episode_end(reader, self.max_length)


def _one_start(episode: EpisodeSoFar) -> Array:
    """Counts an episode's starts: one if it has ended and its length is known exactly, else 0."""
    return (episode.ended & (episode.rows <= LONG_EPISODE)).astype(np.int32)
