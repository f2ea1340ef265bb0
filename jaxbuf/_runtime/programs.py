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

from jaxbuf import _xla
from jaxbuf._batch import Batch, Draw, Index
from jaxbuf._runtime.adding import NewSteps
from jaxbuf._runtime.engine import Engine
from jaxbuf._runtime.mesh import MeshLayout
from jaxbuf._state import State, StateArrays, StateLayout
from jaxbuf._step.spec import Leaves
from jaxbuf._views.base import Overrides
from jaxbuf._views.steps import Steps
from jaxbuf._xla.order import ordering

Argument = tuple[Any, P]
"""A value, and how it is split over the shards."""


class Programs:
    """Runs the engine on every shard, under jit. Programs that write donate the state's arrays.

    Programs that read return the cursors, the entries that changed and their result. They return
    none of the large arrays, so a call from Python neither copies nor consumes those.
    """

    def __init__(
        self, engine: Engine, layout: StateLayout, mesh: MeshLayout, stream_axis: bool, donate: bool
    ) -> None:
        self.engine = engine
        self.layout = layout
        self.mesh = mesh
        self.spec = engine.spec
        self._stream_axis = stream_axis
        self.offload = engine.storage.offload
        self._donate = donate
        writing = self._compile_write
        self.init = _xla.jit(self._init)
        self.clear = writing(self._clear)
        self.add = writing(self._add)
        self.extend = writing(self._extend)
        self.truncate = writing(self._truncate)
        self.update = writing(self._update, static_argnums=4)
        self.update_priorities = writing(self._update_priorities)
        self.sample = _xla.jit(self._sample, static_argnums=(3, 4))
        self.draw = _xla.jit(self._draw, static_argnums=(3, 4))
        self.read = _xla.jit(self._read, static_argnums=3)
        self.index = _xla.jit(self._index, static_argnums=3)
        self.shard_rows = _xla.jit(self._shard_rows)
        self.sample_future = _xla.jit(self._sample_future)
        self.remaining = _xla.jit(self._remaining)
        self.shift = _xla.jit(self._shift)
        self.stats = _xla.jit(self._stats)
        self.stat = _xla.jit(self._stat, static_argnums=(1, 2))

    def _compile_write(
        self, write: Callable[..., StateArrays], **options: Any
    ) -> Callable[..., Any]:
        """Jits `write` once for use under the caller's transformations, and once for Python calls.

        Only the second version donates, because an uncompiled `jax.grad` may return an array that
        it has also donated. A lack of disk space never stops the second version, so call
        `check_room` before it.
        """
        transformed = _xla.jit(write, **options)
        if not self._donate and self.offload is None:
            return transformed
        if self.offload is not None:
            write = self.offload.never_refused(write)
        from_python = _xla.jit(write, donate_argnums=(0,) if self._donate else (), **options)

        def call(*arguments: Any) -> StateArrays:
            traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments))
            return (transformed if traced else from_python)(*arguments)

        return call

    def write_never_refused(
        self, arrays: StateArrays, steps: NewSteps, numbers: Array | None, timed: bool
    ) -> StateArrays:
        """Traces a write to all streams or to some. Call `check_room` before the program runs."""
        write: Callable[..., StateArrays] = self._extend if timed else self._add
        if numbers is not None:
            write = functools.partial(self._write_some, numbers=numbers, timed=timed)
        if self.offload is not None:
            write = self.offload.never_refused(write)
        return write(arrays, steps)

    def check_room(self, arrays: StateArrays) -> None:
        """Raises an `OSError` if the disk will not take another write from Python."""
        if self.offload is not None:
            self.offload.check_room(arrays.storage)

    def check_present(self, arrays: StateArrays) -> bool:
        """Raises if the state's chunks are not in this process. Returns False if it cannot tell."""
        return self.offload is None or self.offload.check_present(arrays.storage)

    def state(self, arrays: StateArrays) -> State:
        """Wraps arrays that one of these programs, or a restore, has made."""
        return State({self.layout.name: arrays}, self.layout)._trusted()

    @functools.cached_property
    def shard_shapes(self) -> StateArrays:
        """The shapes and dtypes of one shard's state."""
        return jax.eval_shape(self.engine.init, self.mesh.number(0))

    def _init(self) -> StateArrays:
        mesh = self.mesh
        numbers = (mesh.number(*range(mesh.shards.count)), mesh.split())
        specs = None if mesh.devices is None else mesh.of_state(self.shard_shapes)
        return mesh.run(lambda shard: _xla.vary(self.engine.init(shard)), numbers, out=specs)

    def _run(
        self, operation: Any, arrays: StateArrays, *more: Argument, out: Any, **settings: Any
    ) -> Any:
        """Runs an operation on each shard. All shards get the same `settings`."""

        def on_shard(arrays: StateArrays, settings: dict[str, Any], *values: Any) -> Any:
            # Under the caller's own shard_map, the state differs wherever an argument does.
            return operation(_xla.vary(arrays, like=(arrays, values)), *values, **settings)

        state = (arrays, self.mesh.of_state(arrays))
        return self.mesh.run(on_shard, state, (settings, P()), *more, out=out)

    def _writing(self, operation: Any, arrays: StateArrays, *more: Argument) -> StateArrays:
        """Runs an operation that returns a new state on each shard."""

        def write(arrays: StateArrays, *values: Any) -> StateArrays:
            after = operation(arrays, *values)
            after = after._replace(storage=self.engine.storage.written(after.storage))
            return _xla.vary(after, like=arrays)

        return self._run(write, arrays, *more, out=self.mesh.of_state(arrays))

    def _reading(
        self, operation: Any, arrays: StateArrays, axes: int, *more: Argument, **settings: Any
    ) -> Any:
        """Runs an operation that returns cursors, entries and a result on each shard.

        The result has `axes` batch axes, of which the last is split over the shards.
        """
        out = (self.mesh.split(), self.mesh.split(), self.mesh.split(axes - 1))
        return self._run(operation, arrays, *more, out=out, **settings)

    def _clear(self, arrays: StateArrays) -> StateArrays:
        return self._writing(self.engine.clear, arrays)

    def _add(self, arrays: StateArrays, step: NewSteps) -> StateArrays:
        return self._extend(arrays, jax.tree.map(lambda x: x[None], step))

    def _extend(self, arrays: StateArrays, steps: NewSteps) -> StateArrays:
        if not self._stream_axis:
            steps = jax.tree.map(lambda x: x[:, None], steps)
        return self._writing(self.engine.extend, arrays, (steps, self.mesh.split(1)))

    def _write_some(
        self, arrays: StateArrays, steps: NewSteps, numbers: Array, timed: bool
    ) -> StateArrays:
        """Writes to the streams with some `numbers`. For a scalar, steps have no stream axis."""
        if not timed:
            steps = jax.tree.map(lambda x: x[None], steps)
        if not numbers.ndim:
            steps = jax.tree.map(lambda x: x[:, None], steps)
        return self._writing(self.engine.extend, arrays, (steps, P()), (numbers.reshape(-1), P()))

    def _truncate(self, arrays: StateArrays, mask: Array | None) -> StateArrays:
        mask = mask if mask is None or self._stream_axis else mask[None]
        return self._writing(self.engine.truncate, arrays, (mask, self.mesh.split()))

    def _update(
        self, arrays: StateArrays, index: Index, fields: Leaves, mask: Any, view: Any
    ) -> StateArrays:
        split = self.mesh.split(index._slot.ndim - 1)
        arguments = ((x, split) for x in (index, fields, mask))
        return self._writing(functools.partial(self.engine.update, view=view), arrays, *arguments)

    def _update_priorities(self, arrays: StateArrays, index: Index, priority: Array) -> StateArrays:
        shape = priority.shape
        shards = self.mesh.shards.count
        if not shape or shape[-1] % shards:  # Pad with an index of -1, which names no item.
            padding = (0, -math.prod(shape) % shards)
            index, priority = jax.tree.map(
                lambda x: jnp.pad(x.ravel(), padding, constant_values=np.int32(-1).astype(x.dtype)),
                self.mesh.replicated((index, priority)),
            )
        split = self.mesh.split(priority.ndim - 1)
        arguments = ((index, split), (priority, split))
        return self._writing(self.engine.update_priorities, arrays, *arguments)

    def _drawing(self, operation: Any, shape: tuple[int, ...], online: bool) -> Any:
        """Binds an operation that draws to one shard's share of the batch `shape`."""
        own = (*shape[:-1], shape[-1] // self.mesh.shards.count)
        return functools.partial(operation, shape=own, online=online)

    def _sample(
        self, arrays: StateArrays, key: Array, overrides: Any, shape: Any, online: bool
    ) -> Any:
        sample = self._drawing(self.engine.sample, shape, online)
        return self._reading(sample, arrays, len(shape), (key, P()), overrides=overrides)

    def _draw(self, arrays: StateArrays, key: Array, leaves: Any, shape: Any, online: bool) -> Any:
        draw = self._drawing(self.engine.draw, shape, online)
        return self._reading(draw, arrays, len(shape), (key, P()), leaves=leaves)

    def _read(self, arrays: StateArrays, items: Draw | Index, overrides: Any, view: Any) -> Any:
        view._check(self.spec)
        axes = jax.tree.leaves(items)[0].ndim
        split = self.mesh.split(axes - 1)
        read = functools.partial(self.engine.read, view=view)
        return self._reading(read, arrays, axes, (items, split), overrides=overrides)

    def _shard_rows(self, arrays: StateArrays, index: Index, leaves: Any) -> Batch:
        """Reads single rows from the arrays of one shard, without the others."""
        probability = jnp.ones(len(index._slot), np.float32)
        epoch_end = jnp.zeros(len(index._slot), bool)
        rows = Draw(index, probability, epoch_end)
        _, _, batch = self.engine.read(
            arrays, rows, view=Steps(), overrides=Overrides(leaves=leaves)
        )
        return batch

    def _index(self, arrays: StateArrays, stream: Array, position: Array, rows: bool) -> Index:
        def index(arrays: StateArrays, *named: Array) -> Index:
            _, _, found = self.engine.index(arrays, *jnp.broadcast_arrays(*named), rows=rows)
            return found

        return self._run(index, arrays, (stream, P()), (position, P()), out=P())

    def _sample_future(
        self, arrays: StateArrays, key: Array, gamma: Any, index: Index, leaves: Any
    ) -> Any:
        axes = index._slot.ndim
        arguments = ((key, P()), (index, self.mesh.split(axes - 1)))
        return self._reading(
            self.engine.sample_future, arrays, axes, *arguments, gamma=gamma, leaves=leaves
        )

    def _remaining(self, arrays: StateArrays, index: Index) -> Array:
        axes = index._slot.ndim
        split = self.mesh.split(axes - 1)
        _, _, rows = self._reading(self.engine.remaining, arrays, axes, (index, split))
        return rows

    def _shift(self, arrays: StateArrays, index: Index, offset: Array) -> Index:
        offset = jnp.broadcast_to(offset, np.broadcast_shapes(index._slot.shape, offset.shape))
        own_index = (index, self.mesh.split(index._slot.ndim - 1))
        own_offset = (offset, self.mesh.split(offset.ndim - 1))
        _, _, moved = self._reading(self.engine.shift, arrays, offset.ndim, own_index, own_offset)
        return moved

    def close(self, arrays: StateArrays) -> None:
        """Frees the chunks from inside a program, after all earlier reads and writes."""
        offload = self.offload
        if offload is None:
            return

        def close(arrays: StateArrays) -> None:
            with ordering(arrays.ring.cursor):
                offload.close_in_program(arrays.storage)

        self._run(close, arrays, out=None)

    def _stats(self, arrays: StateArrays) -> dict[str, Array]:
        return self._run(self.engine.stats, arrays, out=P())

    def _stat(self, arrays: StateArrays, name: str, per_stream: bool) -> Array:
        if not per_stream:
            return self._stats(arrays)[name]

        def of_all_streams(arrays: StateArrays) -> Array:
            return self.mesh.shards.each(self.engine.counts(arrays)[name]).reshape(-1)

        return self._run(of_all_streams, arrays, out=P())
