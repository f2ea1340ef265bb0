"""What a buffer's methods return."""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxbuf import _display, _xla


@struct.dataclass
class Index:
    """Names sampled items: a pytree of `[B]` arrays.

    Slice or reshape it with `jax.tree.map`.
    """

    _stream: Array
    _slot: Array
    _lap: Array

    @property
    def stream(self) -> Array:
        """Each item's stream, or -1 where the index names nothing."""
        return self._stream

    @property
    def slot(self) -> Array:
        """The place of its first row in that stream's ring: the rows before it, modulo the size."""
        return self._slot


@struct.dataclass
class Draw:
    """Items that `Buffer.draw` has picked, for `Buffer.read`. A pytree of `[B]` arrays.

    Attributes:
        index: As in `Batch`.
        probability: As in `Batch`, at the time of the draw.
        epoch_end: As in `Batch`.
    """

    index: Index
    probability: Array
    epoch_end: Array


class Memory(NamedTuple):
    """The bytes that a full buffer takes, over all its devices and processes.

    Attributes:
        device: The state's arrays.
        host: The chunks of `Host`; the index of the chunks, and those on their way to the disk.
        disk: The chunks of `Disk`.
    """

    device: int
    host: int
    disk: int


class Transition(NamedTuple):
    """`batch.data` under `Transitions`: k steps from step t.

    The n-step target is `reward + discount * value(next)`.

    Attributes:
        first: Step t.
        next: Row t + k. After a termination it is the closing row, or else the last step.
        reward: The discounted sum of the k rewards.
        discount: `gamma ** k`, times any discounts of the steps, or 0 after a termination.
        steps: k, which is n, or fewer at an episode's end.
    """

    first: Any
    next: Any
    reward: Any
    discount: Any
    steps: Array


@struct.dataclass
class Batch:
    """Sampled items. `B` is the batch size or shape, and `L` the length of a slice or episode.

    Attributes:
        data: `[B, ...]` or `[B, L, ...]`, in the example's structure; zeros where `mask` is false.
        mask: `[B]` or `[B, L]`. False for padding, and for items the buffer could not supply.
        terminated: As `mask`: the flag that came with each step.
        truncated: As `mask`: the flag that came with each step, unless it also terminated.
        first: As `mask`: an episode's first step.
        final: As `mask`: a closing row.
        index: A pytree of `[B]` arrays that names each item, for `update_priorities`, `update`
            and `sample_future`. It is stale once the item's first row is overwritten.
        probability: `[B]`: the item's chance in one draw, 0 where nothing was supplied.
        epoch_end: `[B]`: true on the item that ends an epoch of `WithoutReplacement`.
    """

    data: Any
    mask: Array
    terminated: Array
    truncated: Array
    first: Array
    final: Array
    index: Index
    probability: Array
    epoch_end: Array

    @_xla.explicit_transfers
    def weights(self, beta: chex.Numeric) -> Array:
        """Importance weights `probability ** -beta`, scaled so that each batch's largest is 1.

        They are 0 where nothing was supplied (Schaul et al. 2016, section 3.4).
        """
        supplied = self.probability > 0
        chance = jnp.where(supplied, self.probability, 1.0)
        ratio = jnp.min(chance, axis=-1, keepdims=True) / chance
        return jnp.where(supplied, ratio ** jnp.asarray(beta, np.float32), 0.0)

    def _table(self) -> _display.LeafTable:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["index"] = getattr(self.index, "_slot", self.index)  # One line for private fields.
        return _display.LeafTable("Batch", _display.rows(fields))

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
