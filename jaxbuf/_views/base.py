"""The protocol of a view."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbuf import _xla
from jaxbuf._step import checks
from jaxbuf._step.choice import LeafChoice
from jaxbuf._step.spec import Spec, show
from jaxbuf._timeline.ring import LAST, TERMINATED, has, is_closing
from jaxbuf._timeline.starts import EpisodeSoFar, ItemShape
from jaxbuf._views.reader import ItemReader, Window
from jaxbuf._views.stack import stacked_leaves

MAX_LENGTH = 1 << 28
"""The limit of every length and stride, which keeps sums of them within int32."""


class ItemData(NamedTuple):
    """The part of a batch that a view supplies. `marks` is 0 where `mask` is false."""

    data: Any
    mask: Array
    marks: Array
    inside: Any = None


class Overrides(NamedTuple):
    """The arguments of one call that replace a view's own. The numbers may be traced."""

    gamma: Array | None = None
    n: Array | None = None
    leaves: LeafChoice | None = None


class View(abc.ABC):
    """A view is a frozen dataclass that says which rows start an item, and which rows it reads.

    Only `_shape` is required. By default an item is the `length` rows from its start on.
    """

    stack: Any

    @abc.abstractmethod
    def _shape(self) -> ItemShape:
        """Returns how many rows an item reads, and at which rows one can start."""

    def _check(self, spec: Spec) -> None:
        """Refuses a step that the view's arguments do not fit."""
        stacked_leaves(self.stack, spec)

    def _pitfall(self, spec: Spec) -> str | None:
        """Returns a warning if the view fits the step, but its batches are likely to mislead."""
        return None

    def _covered(self, reader: ItemReader) -> Array:
        """Returns an `[N, L]` mask of the rows in each item's `data`, or a transition's `first`."""
        shape = (len(reader.valid), self._shape().length or 1)
        return jnp.broadcast_to(reader.valid[:, None], shape)

    def _read(self, reader: ItemReader, overrides: Overrides) -> ItemData:
        """Returns the items at the reader's starts."""
        mask = self._covered(reader)
        has_time_axis = self._shape().length is not None
        (data,) = reader.steps(
            Window(0, mask if has_time_axis else mask[:, 0]), marks=mask.shape[1]
        )
        marks = _xla.where_rows(mask, reader.marks(mask.shape[1]))
        if has_time_axis:
            return ItemData(data, mask, marks)
        return ItemData(data, mask[:, 0], marks[:, 0])

    def _is_start(self, reader: ItemReader) -> Array:
        """Returns whether an item could start at each of the reader's rows.

        It ignores the stride, and does not check that the earlier frames of stacks still exist.
        """
        item = self._shape()
        span = item.span
        rule = item.episodes
        if rule is None:
            return reader.age >= span
        # An item needs no earlier row. So pretend that an episode begins at each row, and ask the
        # rule whether that episode has a start.
        marks = reader.marks(span)
        position = _xla.iota(span)[None]
        ends = has(marks, LAST) & (position < reader.age[:, None])
        last = jnp.min(jnp.where(ends, position, span), axis=1)
        mark = jnp.max(_xla.where_rows(position == last[:, None], marks), axis=1)
        rows = jnp.minimum(jnp.minimum(last + 1, reader.age), span)
        episode = EpisodeSoFar(rows, last < span, has(mark, TERMINATED), is_closing(mark))
        return rule.count(episode) > 0

    def _describe(self) -> dict[str, Any]:
        """Returns the view's type and arguments as JSON values."""
        fields = dataclasses.fields(checks.own_class(self, View))
        arguments = {x.name: getattr(self, x.name) for x in fields}
        stack = {show(path): dataclasses.asdict(x) for path, x in self.stack}
        return {"type": type(self).__name__} | arguments | {"stack": stack}


def until_episode_end(reader: ItemReader, length: int) -> Array:
    """Returns an `[N, length]` mask of the rows from each start on that are in its episode."""
    position = _xla.iota(length)[None]
    last = jnp.where(has(reader.marks(length), LAST), position, length)
    return (position <= jnp.min(last, axis=1, keepdims=True)) & reader.valid[:, None]
