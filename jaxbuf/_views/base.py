"""The protocol of a view."""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbuf import _ring, _xla
from jaxbuf._ring import Rows
from jaxbuf._spec import Spec
from jaxbuf._views.reader import Reader, Window
from jaxbuf._views.stack import Stacks, describe_stacks, stacked_leaves

MAX_LENGTH = 1 << 28
"""The limit of every length and stride, which keeps sums of them within int32."""


class Episode(NamedTuple):
    """Episodes so far, as arrays of one shape."""

    rows: Array
    """Including a closing row."""
    ended: Array
    terminated: Array
    closed: Array
    """Whether it has a closing row."""


class Read(NamedTuple):
    """The part of a batch that a view supplies. `marks` is 0 where `mask` is false."""

    data: Any
    mask: Array
    marks: Array


class View(abc.ABC):
    """A view's starts are every `_stride`-th row, from an episode's first or a stream's.

    The defaults describe an item of one step that ignores episodes.
    """

    stack: Any

    @property
    def _span(self) -> int:
        """The most rows that an item covers, stacked frames aside."""
        return 1

    @property
    def _stride(self) -> int:
        return 1

    @property
    def _length(self) -> int | None:
        """The size of the batch's time axis, if it has one."""
        return None

    @property
    def _episodic(self) -> bool:
        """Whether starts follow `_starts`. If not, a start is valid once `_span` rows exist."""
        return False

    @property
    def _takes_final(self) -> bool:
        return True

    @property
    def _takes_gamma(self) -> bool:
        return False

    @property
    def _spacing(self) -> int:
        """Every how many starts the online queue takes one."""
        return 1

    @property
    def _fewest_rows(self) -> int:
        """The fewest rows that an episode with a start can have."""
        return 1

    def _starts(self, episode: Episode) -> Array:
        """How many starts an episode has so far. It never falls as the episode goes on."""
        raise NotImplementedError

    def _waiting(self, rows: int) -> int:
        """The most stored rows that can become starts when `rows` more are written."""
        raise NotImplementedError

    def _covered(self, reader: Reader) -> Array:
        """`[N, L]`: which rows from each start are in `data`, or in a transition's `first`."""
        return jnp.broadcast_to(reader.valid[:, None], (len(reader.valid), self._length or 1))

    def _is_start(self, reader: Reader) -> Array:
        """`[N]`: whether each stored row would start an item, strides and stacked frames aside."""
        if not self._episodic:
            return reader.age >= self._span
        # An item needs no earlier row, so each row can stand for the first of an episode.
        marks, position = reader.marks(self._span), _xla.iota(self._span)[None]
        ends = _ring.has(marks, _ring.LAST) & (position < reader.age[:, None])
        last = jnp.min(jnp.where(ends, position, self._span), axis=1)
        mark = jnp.max(_xla.where_rows(position == last[:, None], marks), axis=1)
        rows = jnp.minimum(jnp.minimum(last + 1, reader.age), self._span)
        terminated, closed = _ring.has(mark, _ring.TERMINATED), _ring.is_closing(mark)
        return self._starts(Episode(rows, last < self._span, terminated, closed)) > 0

    def _needs(self, reader: Reader) -> Rows:
        """The rows that `_read` would ask the storage for, or a few more."""
        rows = reader.rows(0, self._span, self._lookback)
        covered = jnp.broadcast_to(self._covered(reader), (len(reader.valid), self._span))
        earlier = jnp.broadcast_to(reader.valid[:, None], (len(reader.valid), self._lookback))
        return rows._replace(mask=jnp.concatenate([earlier, covered], axis=1))

    def _read(self, reader: Reader, gamma: Array | None) -> Read:
        """The items at the reader's starts."""
        mask = self._covered(reader)
        (data,) = reader.steps(Window(0, mask if self._length else mask[:, 0]), marks=mask.shape[1])
        marks = _xla.where_rows(mask, reader.marks(mask.shape[1]))
        return Read(data, mask, marks) if self._length else Read(data, mask[:, 0], marks[:, 0])

    def _check(self, spec: Spec) -> None:
        """Refuses an example that the view's arguments do not fit."""
        stacked_leaves(self._stacks, spec)

    @abc.abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """The arguments other than `stack`, as JSON values."""

    @property
    def _stacks(self) -> Stacks:
        return self.stack

    @property
    def _lookback(self) -> int:
        """The most rows before its start that an item reads."""
        return max((stack.frames - 1 for _, stack in self._stacks), default=0)

    def _describe(self) -> dict[str, Any]:
        stack = describe_stacks(self._stacks)
        return {"type": type(self).__name__, **self._arguments(), "stack": stack}


def until_episode_end(reader: Reader, length: int) -> Array:
    """`[N, length]`: the rows from each start that are in its episode."""
    position = _xla.iota(length)[None]
    last = jnp.where(_ring.has(reader.marks(length), _ring.LAST), position, length)
    return (position <= jnp.min(last, axis=1, keepdims=True)) & reader.valid[:, None]
