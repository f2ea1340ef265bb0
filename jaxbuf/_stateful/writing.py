"""The compiled programs with which `ReplayBuffer` writes, alone or together with a sample."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxbuf import _xla
from jaxbuf._buffer import Buffer
from jaxbuf._runtime.adding import NewSteps
from jaxbuf._runtime.core import Core
from jaxbuf._runtime.programs import Programs
from jaxbuf._stateful.drawing import ReadPrograms
from jaxbuf._stateful.staging import Packing
from jaxbuf._views.base import Overrides

_SMALL_BATCH_BYTES = 1 << 18
_ON_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
"""Passing half of a small gather to another thread takes longer than that half does."""


class WritePrograms:
    """The buffer's writes, jitted over a state's flat leaves, which they consume.

    The disk refuses none of them, so check for room first.
    """

    def __init__(self, buffer: Buffer, programs: Programs, tree: Any) -> None:
        self._core = Core.of(buffer)
        self._programs = programs
        self._tree = tree
        self._donated = (0,) if buffer.donate else ()
        self.write = _xla.jit(self._write, static_argnums=3, donate_argnums=self._donated)

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(buffer: Buffer, programs: Programs, tree: Any) -> "WritePrograms":
        """Returns the writes of `buffer`, which equal buffers share."""
        return WritePrograms(buffer, programs, tree)

    def _write(
        self, leaves: list[Array], steps: NewSteps, numbers: Array | None, timed: bool
    ) -> list[Array]:
        _, arrays = self._core.unpack(self._tree.unflatten(leaves))
        return jax.tree.leaves(self._programs.write_never_refused(arrays, steps, numbers, timed))

    def with_sample(
        self, reads: ReadPrograms, packing: Packing, size: tuple[int, ...], online: bool
    ) -> Callable[[list[Array], Array, Overrides, Any], tuple[list[Array], Array, Any]]:
        """Returns one program that writes packed steps and then samples.

        It takes the leaves, the key, the overrides and the steps. It returns the next leaves, the
        next key and the batch.
        """
        spec = self._programs.spec

        def write_and_sample(
            leaves: list[Array], key: Array, overrides: Overrides, packed: Array
        ) -> tuple[list[Array], Array, Any]:
            steps = self._core.rules.check(spec, packing.unpack(packed), timed=True)
            leaves = self._write(leaves, steps, None, timed=True)
            changed, next_key, batch = reads.sample(leaves, key, overrides, size, online)
            return [changed.get(i, leaf) for i, leaf in enumerate(leaves)], next_key, batch

        item = self._core.item
        batch_bytes = math.prod(size) * (item.lookback + item.span) * spec.nbytes
        options = _ON_ONE_THREAD if batch_bytes <= _SMALL_BATCH_BYTES else None
        return _xla.jit(write_and_sample, donate_argnums=self._donated, compiler_options=options)
