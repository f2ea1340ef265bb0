"""The compiled programs with which `ReplayBuffer` samples, transforms and advances its key."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._batch import Batch, Draw, Index
from jaxbuf._buffer import Buffer
from jaxbuf._state import State
from jaxbuf._step import checks
from jaxbuf._step.choice import LeafChoice
from jaxbuf._views.base import Overrides, View

Transform = Callable[[Any], Any]
ReadResult = tuple[dict[int, Array], Array, Any]
"""The state's changed leaves by position, the next key, and the batch or the draw."""


def first_key(seed: int) -> np.ndarray:
    """Returns a legacy PRNG key to use as a 64-bit counter. Each seed starts somewhere else."""
    seed = checks.integer("seed", seed, 0, 2**64 - 1)
    return np.random.SeedSequence(seed).generate_state(2)


def _next_key(key: Array) -> Array:
    # Samplers hash their key, so counting does what `jax.random.split` does, without its loop.
    low = key[1] + np.uint32(1)
    return jnp.stack([key[0] + (low == 0).astype(np.uint32), low])


class ReadPrograms:
    """The buffer's reading methods, jitted over a state's flat leaves, which jit takes fastest.

    They return only the small leaves that change, so the ring is neither copied nor consumed.
    """

    def __init__(self, buffer: Buffer, tree: Any, transform: Transform | None) -> None:
        self._buffer = buffer
        self._tree = tree
        self._transform = transform
        self.has_transform = transform is not None
        self.sample = _xla.jit(self._sample, static_argnums=(3, 4))
        self.draw = _xla.jit(self._draw, static_argnums=(3, 4))
        self.read = _xla.jit(self._read, static_argnums=4)
        self.sample_future = _xla.jit(self._sample_future)

    @staticmethod
    def of(buffer: Buffer, tree: Any, transform: Transform | None) -> "ReadPrograms":
        """Returns the programs of `buffer`. Equal buffers without a transform share them."""
        return _shared(buffer, tree) if transform is None else ReadPrograms(buffer, tree, transform)

    def _sample(
        self,
        leaves: list[Array],
        key: Array,
        overrides: Overrides,
        size: tuple[int, ...],
        online: bool,
    ) -> ReadResult:
        state = self._tree.unflatten(leaves)
        state, batch = self._buffer.sample(state, key, size, **overrides._asdict(), online=online)
        return _changed(leaves, state), _next_key(key), self._transformed(batch)

    def _draw(
        self,
        leaves: list[Array],
        key: Array,
        choice: LeafChoice | None,
        size: tuple[int, ...],
        online: bool,
    ) -> ReadResult:
        state = self._tree.unflatten(leaves)
        state, drawn = self._buffer.draw(state, key, size, online=online, leaves=choice)
        return _changed(leaves, state), _next_key(key), drawn

    def _read(
        self,
        leaves: list[Array],
        key: Array,
        overrides: Overrides,
        items: Draw | Index,
        view: View | None,
    ) -> ReadResult:
        state, batch = self._buffer.read(
            self._tree.unflatten(leaves), items, view=view, **overrides._asdict()
        )
        return _changed(leaves, state), key, batch if view else self._transformed(batch)

    def _transformed(self, batch: Batch) -> Batch:
        if self._transform is None:
            return batch
        return dataclasses.replace(batch, data=self._transform(batch.data))

    def _sample_future(
        self,
        leaves: list[Array],
        key: Array,
        gamma: Array | None,
        index: Index,
        choice: LeafChoice | None,
    ) -> ReadResult:
        state = self._tree.unflatten(leaves)
        state, batch = self._buffer.sample_future(state, key, index, gamma=gamma, leaves=choice)
        return _changed(leaves, state), _next_key(key), batch


@functools.lru_cache(maxsize=256)
def _shared(buffer: Buffer, tree: Any) -> ReadPrograms:
    return ReadPrograms(buffer, tree, None)


def _changed(before: list[Array], state: State) -> dict[int, Array]:
    return {i: leaf for i, leaf in enumerate(jax.tree.leaves(state)) if leaf is not before[i]}
