"""The protocol of a view."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbuf import _xla
from jaxbuf._step import checks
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


class Overrides(NamedTuple):
    """The arguments of one call that replace a view's own. They may be traced."""

    gamma: Array | None = None
    n: Array | None = None


class View(abc.ABC):
    """A view is a frozen dataclass that says which rows start an item, and which rows it reads.

    Only `_shape` is required. By default an item is the `length` rows from its start on.
    """

    stack: Any

    @abc.abstractmethod
    def _shape(self) -> ItemShape: ...

    def _check(self, spec: Spec) -> None:
        """Refuses a step that the view's arguments do not fit."""
        stacked_leaves(self.stack, spec)

    def _pitfall(self, spec: Spec) -> str | None:
        """Returns a warning if the view fits the step, but its batches are likely to mislead."""
        return None

    def _covered(self, reader: ItemReader) -> Array:
        """Returns as `[N, L]` which rows are in each item's `data`, or a transition's `first`."""
        shape = (len(reader.valid), self._shape().length or 1)
        return jnp.broadcast_to(reader.valid[:, None], shape)

    def _read(self, reader: ItemReader, overrides: Overrides) -> ItemData:
        """Returns the items at the reader's starts."""
        mask, timed = self._covered(reader), self._shape().length is not None
        (data,) = reader.steps(Window(0, mask if timed else mask[:, 0]), marks=mask.shape[1])
        marks = _xla.where_rows(mask, reader.marks(mask.shape[1]))
        return ItemData(data, mask, marks) if timed else ItemData(data, mask[:, 0], marks[:, 0])

    def _is_start(self, reader: ItemReader) -> Array:
        """Returns whether the reader's rows would start items, strides and stacked frames aside."""
        _, span, *_, rule = self._shape()
        if rule is None:
            return reader.age >= span
        # An item needs no earlier row, so each row can stand for the first of an episode.
        marks, position = reader.marks(span), _xla.iota(span)[None]
        ends = has(marks, LAST) & (position < reader.age[:, None])
        last = jnp.min(jnp.where(ends, position, span), axis=1)
        mark = jnp.max(_xla.where_rows(position == last[:, None], marks), axis=1)
        rows = jnp.minimum(jnp.minimum(last + 1, reader.age), span)
        episode = EpisodeSoFar(rows, last < span, has(mark, TERMINATED), is_closing(mark))
        return rule.count(episode) > 0

    def _describe(self) -> dict[str, Any]:
        fields = dataclasses.fields(checks.own_class(self, View))
        arguments = {x.name: getattr(self, x.name) for x in fields}
        stack = {show(path): dataclasses.asdict(x) for path, x in self.stack}
        return {"type": type(self).__name__} | arguments | {"stack": stack}


def until_episode_end(reader: ItemReader, length: int) -> Array:
    """Returns as `[N, length]` which rows from each start on are in its episode."""
    position = _xla.iota(length)[None]
    last = jnp.where(has(reader.marks(length), LAST), position, length)
    return (position <= jnp.min(last, axis=1, keepdims=True)) & reader.valid[:, None]
