"""A state that changes in place: its arrays, its staged steps and a lower bound on its items."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxbuf._batch import Batch, Draw, Index
from jaxbuf._buffer import Buffer
from jaxbuf._runtime.core import Core
from jaxbuf._samplers.online import Online
from jaxbuf._state import State
from jaxbuf._stateful.drawing import ReadPrograms, ReadResult, Transform
from jaxbuf._stateful.staging import AddCall, StepStage
from jaxbuf._step import inputs
from jaxbuf._step.spec import as_dicts

_EXACT_LENGTHS = 2
"""How many lengths of `extend` are compiled as they come. Others are padded to a power of two."""


class LiveState:
    """One state of one buffer. The caller holds a lock around every use."""

    def __init__(self, buffer: Buffer, state: State, transform: Transform | None) -> None:
        self.buffer, self._core = buffer, Core.of(buffer)
        self.spec = self._core.open(state)[0].spec
        self.drains = isinstance(buffer.sampler, Online) and buffer.sampler.fallback is None
        """Whether a draw leaves fewer items to draw."""
        self._tree: Any = jax.tree.structure(state)
        self._leaves: list[Array] = []
        self._lent: State | None = None
        self._keep(state)
        self._close = self._core.closer(state)
        self.stage = StepStage(self.spec, self._core.stream_shape)
        self._drawing = ReadPrograms.of(buffer, self._tree, transform)
        self._lengths: set[int] = set()
        # Asking the device for the count would make every call wait for it.
        self._fewest_items, self._exact = 0, False

    @property
    def written(self) -> State:
        """The state without the steps that are still staged on the host."""
        return self._core.unflatten(self._tree, self._leaves)

    def state(self) -> State:
        """Writes the staged steps, and returns the state."""
        self._flush()
        return self.written

    def lend(self) -> State:
        """Returns the state for the user, and remembers it for `take_back`."""
        self._lent = self.state()
        return self._lent

    def take_back(self) -> None:
        """Adopts the arrays that a dataset loader has put into the state from `lend`, if any."""
        # Ctrl-C may have kept the user from assigning the loader's result.
        if self._lent is not None and self._core.refilled(self._lent):
            self._keep(self._lent)
            self._fewest_items, self._exact = 0, False

    def change(self, method: Callable[..., State], *args: Any, **kwargs: Any) -> None:
        """Applies a method of the buffer that leaves the number of items as it is."""
        self._keep(method(self.state(), *args, **kwargs))

    def replace(self, state: State) -> None:
        """Switches to another state with the same step structure, and drops the staged steps."""
        self._keep(state)
        self._close = self._core.closer(state)
        self.stage.clear()
        self._fewest_items, self._exact = 0, False

    def closer(self) -> Callable[[], None]:
        """Returns a function that frees the state's chunks, even if a failed call consumed it."""
        with contextlib.suppress(RuntimeError, ValueError):
            jax.block_until_ready(self._leaves)
            return self._core.closer(self.written, families=False)
        return self._close

    def add(self, call: AddCall, stream: int | None) -> None:
        """Adds one step, or several, to all streams or to one."""
        if self.stage.collect(call, stream):
            return
        self._flush()
        if self.stage.collect(call, stream):
            return
        leaves = inputs.flatten(self.spec, call[0], "step")
        axes = len(self._stream_axis(stream)) + 1
        pairs = zip(leaves, self.spec.leaves, strict=True)
        if all(np.ndim(x) == axes + len(leaf.shape) for x, leaf in pairs):
            self.extend(call, stream)
        else:
            self._write(call, stream, 1, timed=False)
            self.stage.learn(call, stream)

    def extend(self, call: AddCall, stream: int | None) -> None:
        self._flush()
        length = inputs.length(self.spec, inputs.flatten(self.spec, call[0], "steps"))
        if length in self._lengths or len(self._lengths) < _EXACT_LENGTHS:
            self._write(call, stream, length, timed=True)
            self._lengths.add(length)
        else:
            self._write(self._padded(call, stream, length), stream, length, timed=True)

    def steps_in(self, call: AddCall) -> int:
        """Returns how many steps an accepted call has added, over all streams."""
        shape = np.shape(inputs.flatten(self.spec, call[0], "step")[0])
        leading = shape[: len(shape) - len(self.spec.leaves[0].shape)]
        if (mask := call[4]) is None:
            return math.prod(leading)
        return int(np.count_nonzero(np.broadcast_to(mask, leading)))

    def _stream_axis(self, stream: int | None) -> tuple[int, ...]:
        return self._core.stream_shape if stream is None else ()

    def _padded(self, call: AddCall, stream: int | None, length: int) -> AddCall:
        """Pads NumPy steps with masked ones, so that episodes of any length share programs."""
        call = as_dicts(call)
        if any(isinstance(x, Array) for x in jax.tree.leaves(call)):
            return call
        steps, terminated, truncated, final, mask, priority = call
        flags = (terminated, truncated, mask, priority)
        checked = self._core.check_steps(self.spec, steps, flags, final, True, stream is not None)
        extra = (1 << max(length - 1, 7).bit_length()) - length
        mask = checked.mask
        if mask is None:
            mask = np.ones((length, *self._stream_axis(stream)), bool)
        call = (steps, checked.terminated, checked.truncated, final, mask, checked.priority)
        call = jax.tree.map(np.asarray, call)
        return jax.tree.map(
            lambda x: np.concatenate([x, np.zeros((extra, *x.shape[1:]), x.dtype)]), call
        )

    def _flush(self) -> None:
        if count := self.stage.count:
            call, timed = self.stage.waiting()
            self._write(call, None, count, timed)
            self.stage.clear()

    def _write(self, call: AddCall, stream: int | None, steps: int, timed: bool) -> None:
        step, terminated, truncated, final, mask, priority = call
        if stream is None:
            method = self.buffer.extend if timed else self.buffer.add
            named = {"terminated": terminated, "truncated": truncated, "mask": mask}
            self._keep(method(self.written, step, final=final, priority=priority, **named))
        else:
            programs, arrays = self._core.open(self.written)
            flags = (terminated, truncated, mask, priority)
            checked = self._core.check_steps(self.spec, step, flags, final, timed, one_stream=True)
            self._keep(
                programs.state(programs.write_stream(arrays, checked, np.int32(stream), timed))
            )
        # A row that is overwritten ends its own item, and those that stack its frame.
        rows = steps * self._core.streams * (1 if final is None else 2)
        self._fewest_items -= rows * (1 + self._core.item.lookback)
        self._exact = False

    def _keep(self, state: State) -> None:
        leaves = jax.tree.leaves(state)
        self._refuse_tracer(leaves)
        self._leaves, self._lent = leaves, None

    def num_items(self) -> int:
        self._flush()
        if not self._exact:
            count = self.buffer.num_items(self.written)
            self._refuse_tracer([count])
            self._fewest_items, self._exact = int(count), True
        return self._fewest_items

    def has_items(self, count: Any) -> bool:
        """Returns whether there are `count` items. It waits for the device only if it must."""
        self._flush()
        return bool(self._fewest_items >= count or self.num_items() >= count)

    def sample(self, key: Any, overrides: Any, size: Any, online: bool) -> tuple[Array, Batch]:
        """Returns the next key and a batch. Call `has_items` first, to write the staged steps."""
        return self._counted(self._drawing.sample(self._leaves, key, overrides, size, online), size)

    def draw(self, key: Any, size: Any, online: bool) -> tuple[Array, Draw]:
        """Returns the next key and a draw. Call `has_items` first, as for `sample`."""
        return self._counted(self._drawing.draw(self._leaves, key, size, online), size)

    def _counted(self, drawn: ReadResult, size: tuple[int, ...]) -> tuple[Array, Any]:
        result = self._took(drawn)
        if self.drains:
            self._fewest_items -= math.prod(size)
            self._exact = False
        return result

    def read(self, key: Any, overrides: Any, items: Draw | Index, view: Any) -> Batch:
        self._flush()
        return self._took(self._drawing.read(self._leaves, key, overrides, items, view))[1]

    def sample_future(self, key: Any, gamma: Any, index: Any) -> tuple[Array, Batch]:
        self._flush()
        return self._took(self._drawing.sample_future(self._leaves, key, gamma, index))

    def _took(self, drawn: ReadResult) -> tuple[Array, Any]:
        changed, key, batch = drawn
        self._refuse_tracer([key])
        for i, leaf in changed.items():
            self._leaves[i] = leaf
        return key, batch

    @staticmethod
    def _refuse_tracer(leaves: list[Any]) -> None:
        if isinstance(leaves[0], jax.core.Tracer):
            raise TypeError(
                "A ReplayBuffer changes in place, so it cannot be used inside jit, scan or vmap. "
                "Call it outside, or use Buffer, whose methods take and return a state."
            )
