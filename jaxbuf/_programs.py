"""The compiled programs of one buffer for one structure of step."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from jaxbuf._batch import Batch, Draw, Index
from jaxbuf._engine import Engine, Input
from jaxbuf._mesh import Spread
from jaxbuf._spec import Leaves
from jaxbuf._state import Layout, Parts
from jaxbuf._storage.base import HANDLE


class Programs:
    """Runs the engine on every shard, under jit. Programs that write donate the state's arrays.

    Those that sample return only the small arrays that change, so that a call from Python neither
    copies nor consumes the ring.
    """

    def __init__(
        self, engine: Engine, layout: Layout, spread: Spread, stream_axis: bool, donate: bool
    ) -> None:
        self.engine, self.layout, self.spread = engine, layout, spread
        self._stream_axis = stream_axis
        writing: Callable[..., Any] = _donating if donate else jax.jit
        self.init = jax.jit(self._init)
        self.clear = writing(self._clear)
        self.add = writing(self._add)
        self.extend = writing(self._extend)
        self.truncate = writing(self._truncate)
        self.update = writing(self._update)
        self.update_priorities = writing(self._update_priorities)
        self.sample = jax.jit(self._sample, static_argnums=(3, 4))
        self.draw = jax.jit(self._draw, static_argnums=(2, 3))
        self.read = jax.jit(self._read)
        self.sample_future = jax.jit(self._sample_future)
        self.stats = jax.jit(self._stats)
        self.stat = jax.jit(self._stat, static_argnums=1)

    @functools.cached_property
    def shard_shapes(self) -> Parts:
        """The shapes and dtypes of one shard's state."""
        return jax.eval_shape(self.engine.init, self.spread.number(0))

    def _init(self) -> Parts:
        specs = self.spread.mesh and self.spread.of_parts(self.shard_shapes)
        numbers = self.spread.number(*range(self.spread.peers.count))
        return self.spread.run(self.engine.init, (numbers, self.spread.split()), out=specs)

    def _change(self, function: Callable[..., Parts], parts: Parts, *more: tuple[Any, P]) -> Parts:
        specs = self.spread.of_parts(parts)
        return self.spread.run(function, (parts, specs), *more, out=specs)

    def _clear(self, parts: Parts) -> Parts:
        return self._change(self.engine.clear, parts)

    def _add(self, parts: Parts, step: Input) -> Parts:
        return self._extend(parts, jax.tree.map(lambda x: x[None], step))

    def _extend(self, parts: Parts, steps: Input) -> Parts:
        if not self._stream_axis:
            steps = jax.tree.map(lambda x: x[:, None], steps)
        return self._change(self.engine.extend, parts, (steps, self.spread.split(1)))

    def _truncate(self, parts: Parts, mask: Array | None) -> Parts:
        mask = mask if mask is None or self._stream_axis else mask[None]
        return self._change(self.engine.truncate, parts, (mask, self.spread.split()))

    def _update(self, parts: Parts, index: Index, fields: Leaves, mask: Array | None) -> Parts:
        rows = self.spread.split(index._slot.ndim - 1)
        return self._change(self.engine.update, parts, (index, rows), (fields, rows), (mask, rows))

    def _update_priorities(self, parts: Parts, index: Index, priorities: Array) -> Parts:
        shape, shards = priorities.shape, self.spread.peers.count
        if not shape or shape[-1] % shards:
            index, priorities = self.spread.whole((index, priorities))
            padding = (0, -math.prod(shape) % shards)
            index = jax.tree.map(
                lambda x: jnp.pad(x.reshape(-1), padding, constant_values=_none(x)), index
            )
            priorities = jnp.pad(priorities.reshape(-1), padding)
        rows = self.spread.split(priorities.ndim - 1)
        return self._change(self.engine.update_priorities, parts, (index, rows), (priorities, rows))

    def _sample(
        self, parts: Parts, key: Array, gamma: Array | None, shape: tuple[int, ...], online: bool
    ) -> tuple[Array, dict[str, Any], Batch]:
        spread = self.spread
        own = (*shape[:-1], shape[-1] // spread.peers.count)
        return spread.run(
            functools.partial(self.engine.sample, shape=own, online=online),
            *((parts, spread.of_parts(parts)), (key, P()), (gamma, P())),
            out=(spread.split(), spread.split(), spread.split(len(shape) - 1)),
        )

    def _draw(
        self, parts: Parts, key: Array, shape: tuple[int, ...], online: bool
    ) -> tuple[Array, dict[str, Any], Draw]:
        spread = self.spread
        own = (*shape[:-1], shape[-1] // spread.peers.count)
        return spread.run(
            functools.partial(self.engine.draw, shape=own, online=online),
            *((parts, spread.of_parts(parts)), (key, P())),
            out=(spread.split(), spread.split(), spread.split(len(shape) - 1)),
        )

    def _read(self, parts: Parts, items: Draw | Index, gamma: Array | None) -> tuple[Array, Batch]:
        spread, rows = self.spread, self.spread.split(jax.tree.leaves(items)[0].ndim - 1)
        return spread.run(
            self.engine.read,
            *((parts, spread.of_parts(parts)), (items, rows), (gamma, P())),
            out=(spread.split(), rows),
        )

    def _sample_future(
        self, parts: Parts, key: Array, gamma: Array | None, index: Index
    ) -> tuple[Array, Batch]:
        spread, rows = self.spread, self.spread.split(index._slot.ndim - 1)
        return spread.run(
            self.engine.sample_future,
            *((parts, spread.of_parts(parts)), (key, P()), (gamma, P()), (index, rows)),
            out=(spread.split(), rows),
        )

    def close(self, parts: Parts) -> None:
        """Only inside a program."""

        def close(parts: Parts) -> tuple[()]:
            self.engine.storage.close(parts.storage, parts.ring)
            return ()

        if HANDLE in parts.storage:
            self.spread.run(close, (parts, self.spread.of_parts(parts)), out=())

    def _stats(self, parts: Parts) -> dict[str, Array]:
        return self.spread.run(self.engine.stats, (parts, self.spread.of_parts(parts)), out=P())

    def _stat(self, parts: Parts, name: str) -> Array:
        return self._stats(parts)[name]


def _donating(function: Callable[..., Parts]) -> Callable[..., Parts]:
    """`function` under jit, consuming its first argument unless a transformation is at work.

    An uncompiled `jax.grad` may hand back as a result an array that it has also donated.
    """
    keeps, consumes = jax.jit(function), jax.jit(function, donate_argnums=0)

    def call(*arguments: Any) -> Parts:
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments))
        return (keeps if traced else consumes)(*arguments)

    return call


def _none(field: Array) -> np.ndarray:
    """The value of an index's field that names no item."""
    return np.array(-1).astype(field.dtype)
