"""The view of whole episodes."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxbuf import _arguments, _ring
from jaxbuf._views.base import MAX_LENGTH, Episode, View, until_episode_end
from jaxbuf._views.reader import Reader
from jaxbuf._views.stack import freeze_stacks


@dataclasses.dataclass(frozen=True)
class Episodes(View):
    """One item is a finished episode, padded and masked: `batch.data` is `[B, max_length, ...]`.

    An episode whose first row was overwritten is no item.

    Args:
        max_length: The rows in an item. A closing row counts, and a longer episode is cut.
        stack: Leaves to return as frame stacks; see `Stack`.
    """

    max_length: int
    _: dataclasses.KW_ONLY
    stack: Any = None

    def __post_init__(self) -> None:
        length = _arguments.integer("Episodes' max_length", self.max_length, maximum=MAX_LENGTH)
        _arguments.settle(self, max_length=length, stack=freeze_stacks(self.stack))

    @property
    def _span(self) -> int:
        return self.max_length

    @property
    def _length(self) -> int:
        return self.max_length

    @property
    def _episodic(self) -> bool:
        return True

    def _starts(self, episode: Episode) -> Array:
        return (episode.ended & (episode.rows <= _ring.LONG_EPISODE)).astype(np.int32)

    def _waiting(self, rows: int) -> int:
        return 1

    def _is_start(self, reader: Reader) -> Array:
        return _ring.has(reader.marks(self.max_length)[:, 0], _ring.FIRST) & reader.finished

    def _covered(self, reader: Reader) -> Array:
        return until_episode_end(reader, self.max_length)

    def _arguments(self) -> dict[str, Any]:
        return {"max_length": self.max_length}
