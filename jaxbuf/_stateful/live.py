"""A state that changes in place: its arrays, its staged steps and a lower bound on its items."""

import collections
import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._batch import Batch
from jaxbuf._buffer import Buffer
from jaxbuf._runtime.adding import AddArguments, NewSteps, Streams
from jaxbuf._runtime.core import Core
from jaxbuf._samplers.online import Online
from jaxbuf._state import State
from jaxbuf._stateful.drawing import ReadPrograms, ReadResult, Transform
from jaxbuf._stateful.staging import StepStage
from jaxbuf._stateful.writing import WritePrograms
from jaxbuf._step import inputs
from jaxbuf._storage.door import Claim
from jaxbuf._views.base import Overrides

_EXACT_LENGTHS = 2
"""How many lengths of `extend` are compiled as they come. Others are padded to a power of two."""
_TURNS_BEFORE_FUSING = 100
"""Once a loop has added and sampled in the same way so often, one program does both."""
_IN_A_TRANSFORMATION = (
    "A ReplayBuffer changes in place, so it cannot be used inside jit, scan or vmap. Call it "
    "outside, or use Buffer, whose methods take and return a state."
)


class LiveState:
    """One state of one buffer. The caller holds a lock around every use."""

    def __init__(self, buffer: Buffer, state: State, transform: Transform | None) -> None:
        self.buffer = buffer
        self._core = Core.of(buffer)
        self._rules = self._core.rules
        programs, _ = self._core.unpack(state)
        self.spec = programs.spec
        self._offload = programs.offload
        self.drains = isinstance(buffer.sampler, Online) and buffer.sampler.fallback is None
        """Whether a draw leaves fewer items to draw."""
        self._tree: Any = jax.tree.structure(state)
        self._leaves: list[Array] = []
        self._lent: State | None = None
        self._claim = self._adopt(state)
        """It frees the chunks if the state is lost, as when the user's own loop has donated it."""
        self.stage = StepStage(self.spec, self._core.stream_shape)
        self.programs = ReadPrograms.of(buffer, self._tree, transform)
        """The programs that `run` takes."""
        self._writes = WritePrograms.of(buffer, programs, self._tree)
        self._runs_users_code = any(map(callable, (transform, *vars(buffer.view).values())))
        self._turns: collections.Counter[Any] = collections.Counter()
        """How often each kind of staged steps was followed by each kind of sample."""
        self._fused: dict[Any, Callable[..., Any]] = {}
        self._lengths: set[int] = set()
        self._fewest_items = 0
        """A lower bound on the items. Asking the device would make every call wait for it."""
        self._exact = False
        """Whether that bound is the true count."""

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
            self._forget_count()

    def change(self, method: Callable[..., State], *args: Any, **kwargs: Any) -> None:
        """Applies a method of the buffer that leaves the number of items as it is."""
        self._keep(method(self.state(), *args, **kwargs))

    def replace(self, state: State) -> None:
        """Switches to another state with the same step structure, and drops the staged steps."""
        self._claim = self._adopt(state)
        self.stage.clear()
        self._forget_count()

    def go_on_with(self, state: State) -> None:
        """Keeps a state that a method of the buffer has made from this one."""
        self._keep(state)
        self._forget_count()

    def _adopt(self, state: State) -> Claim:
        self._refuse_tracer(jax.tree.leaves(state))
        adopted, claim = self._core.adopt(state)
        self._keep(adopted)
        return claim

    def claim(self) -> Claim:
        """Returns the claim on the state's chunks, even if the state was consumed."""
        self.take_back()
        with contextlib.suppress(RuntimeError, ValueError):
            jax.block_until_ready(self._leaves)
            return self._core.claim(self.written)
        return self._claim

    def add(self, given: AddArguments, stream: Streams) -> None:
        """Adds one step, or several, to some streams."""
        if self.stage.collect(given, stream):
            return
        self._flush()
        if self.stage.collect(given, stream):
            return
        if self._rules.has_time_axis(self.spec, given.steps, stream):
            self.extend(given, stream)
        else:
            self._check_room()
            step = self._rules.check(self.spec, given, timed=False, stream=stream)
            self._write(step, stream, 1, timed=False)
            self.stage.learn(given, stream)

    def extend(self, given: AddArguments, stream: Streams) -> None:
        """Adds steps that have a time axis to some streams."""
        self._flush()
        self._check_room()
        steps = self._rules.check(self.spec, given, timed=True, stream=stream)
        length = len(steps.leaves[0])
        if len(self._lengths) < _EXACT_LENGTHS:
            self._lengths.add(length)
        if length not in self._lengths:
            steps = _padded(steps, self._rules.stream_axis(stream))
        self._write(steps, stream, length, timed=True)

    def steps_in(self, given: AddArguments) -> int:
        """Returns how many steps an accepted call has added, over all streams."""
        shape = np.shape(inputs.flatten(self.spec, given.steps, "step")[0])
        leading = shape[: len(shape) - len(self.spec.leaves[0].shape)]
        if given.mask is None:
            return math.prod(leading)
        mask = given.mask if isinstance(given.mask, np.ndarray) else jax.device_get(given.mask)
        return int(np.count_nonzero(inputs.flag(mask, (leading,), "mask", "it was accepted")))

    def _flush(self) -> None:
        if count := self.stage.count:
            staged, timed = self.stage.waiting()
            self._write(self._rules.check(self.spec, staged, timed=timed), None, count, timed)
            self._after_staged_write()

    def _after_staged_write(self) -> None:
        self.stage.clear()
        try:
            self._check_room()
        except OSError:  # The steps that were accepted are safe. The next add is to raise.
            self.stage.forget_calls()

    def _check_room(self) -> None:
        if self._offload is not None and self._offload.may_lack_room:
            programs, arrays = self._core.unpack(self.written)
            programs.check_room(arrays)

    def _write(self, steps: NewSteps, stream: Streams, length: int, timed: bool) -> None:
        """Writes at most `length` steps to each of some streams."""
        self._check_usable()
        numbers = None if stream is None else np.array(stream, np.int32)
        self._keep_leaves(self._writes.write(self._leaves, steps, numbers, timed))
        self._lower_count(self._items_at_risk(length, steps.final is not None))

    def _check_usable(self) -> None:
        """Raises if the user has taken the state, and donated it to a call of their own."""
        first = self._leaves[0]
        if isinstance(first, Array) and first.is_deleted():
            self._core.unpack(self.written)

    def _items_at_risk(self, length: int, has_final: bool) -> int:
        """Returns the most items that a write of `length` steps to each stream can end."""
        # A row that is overwritten ends its own item, and those that stack its frame.
        rows = length * self._core.streams * (2 if has_final else 1)
        return rows * (1 + self._core.item.lookback)

    def _keep(self, state: State) -> None:
        self._keep_leaves(jax.tree.leaves(state))

    def _keep_leaves(self, leaves: list[Array]) -> None:
        self._refuse_tracer(leaves)
        self._leaves = leaves
        self._lent = None

    def _forget_count(self) -> None:
        self._fewest_items = 0
        self._exact = False

    def _lower_count(self, items: int) -> None:
        """Notes that up to so many items may have gone."""
        self._fewest_items -= items
        self._exact = False

    def num_items(self) -> int:
        self._flush()
        if not self._exact:
            count = self.buffer.num_items(self.written)
            self._refuse_tracer([count])
            self._fewest_items = int(jax.device_get(count))
            self._exact = True
        return self._fewest_items

    def has_items(self, count: Any) -> bool:
        """Returns whether there are `count` items. It waits for the device only if it must."""
        at_risk = self._items_at_risk(self.stage.count, self.stage.has_final)
        return bool(self._fewest_items - at_risk >= count or self.num_items() >= count)

    def sample(
        self, key: Any, overrides: Overrides, size: tuple[int, ...], online: bool
    ) -> tuple[Array, Batch]:
        """Writes the staged steps and samples. Returns the next key and the batch."""
        if self.stage.count and self._may_fuse(overrides):
            packing, packed = self.stage.packed()
            kind = (packing, size, online)
            if fused := self._fused.get(kind):
                return self._run_fused(fused, key, overrides, packed)
            self._turns[kind] += 1
            if self._turns[kind] == _TURNS_BEFORE_FUSING:
                self._fused[kind] = self._writes.with_sample(self.programs, *kind)
        return self.run(self.programs.sample, key, overrides, size, online)

    def _may_fuse(self, overrides: Overrides) -> bool:
        """Returns whether the read is sure to succeed, or it would take the state with it."""
        if self._runs_users_code or self.buffer.sharding is not None or self._can_fail_late():
            return False
        if jax.debug_nans.value or jax.debug_infs.value:  # JAX would run the program twice.
            return False
        return not any(isinstance(value, jax.core.Tracer) for value in overrides)

    def _run_fused(self, program: Callable[..., Any], *arguments: Any) -> tuple[Array, Batch]:
        self._check_usable()
        try:
            leaves, next_key, batch = program(self._leaves, *arguments)
        except ValueError:  # As when JAX refuses a program's compiler options inside another.
            if _xla.tracing():
                raise TypeError(_IN_A_TRANSFORMATION) from None
            raise
        self._keep_leaves(leaves)
        self._lower_count(self._items_at_risk(self.stage.count, self.stage.has_final))
        self._after_staged_write()
        return next_key, batch

    def run(
        self, program: Callable[..., ReadResult], key: Any, *arguments: Any
    ) -> tuple[Array, Any]:
        """Runs one of `programs` on the state. Returns the next key, and the batch or the draw.

        If this raises, the state is as it was.
        """
        self._flush()
        changed, next_key, result = program(self._leaves, key, *arguments)
        self._refuse_tracer([next_key])
        if self._can_fail_late():
            # The error may come after the call has returned. It is then attached to the new
            # cursors, and every later program that took them would fail too.
            for leaf in changed.values():
                leaf.block_until_ready()
        for position, leaf in changed.items():
            self._leaves[position] = leaf
        return next_key, result

    def _can_fail_late(self) -> bool:
        """Returns whether a read is worth waiting for, since it may fail while it runs.

        A chunk can be damaged, and a transform can have a host callback. On `Device` nothing waits,
        because the call would no longer overlap with the caller's next work.
        """
        return self._offload is not None and (
            self.programs.has_transform or self._offload.reads_can_fail
        )

    def drew(self, items: int) -> None:
        """Notes that so many items were drawn, which a queue then no longer holds."""
        if self.drains:
            self._lower_count(items)

    def prepare_undo(self) -> Callable[[], None]:
        """Returns a function that takes back all that `run` and `drew` change from now on."""
        self._flush()
        leaves = self._leaves
        before = leaves.copy()

        def undo() -> None:
            leaves[:] = before  # A write starts a new list, so no donated array comes back.
            self._forget_count()

        return undo

    @staticmethod
    def _refuse_tracer(leaves: list[Any]) -> None:
        if isinstance(leaves[0], jax.core.Tracer):
            raise TypeError(_IN_A_TRANSFORMATION)


def _padded(steps: NewSteps, stream_axis: tuple[int, ...]) -> NewSteps:
    """Pads NumPy steps with masked ones, so that episodes of any length share programs."""
    if any(isinstance(x, Array) for x in jax.tree.leaves(steps)):
        return steps
    length = len(steps.leaves[0])
    extra = (1 << max(length - 1, 7).bit_length()) - length
    mask: Any = np.ones((length, *stream_axis), bool) if steps.mask is None else steps.mask

    def pad(array: np.ndarray) -> np.ndarray:
        return np.concatenate([array, np.zeros((extra, *array.shape[1:]), array.dtype)])

    masked = steps._replace(mask=mask)
    return jax.tree.map(pad, masked) if extra else masked
