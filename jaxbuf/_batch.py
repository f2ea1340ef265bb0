"""The types that a buffer's methods return."""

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
    """Identifies items in a buffer, so that you can read or update them later.

    You get one as `batch.index` or from `Buffer.index`. It is a pytree of arrays of shape `[B]`,
    where `B` is the batch size or shape. To slice or reshape it, use `jax.tree.map`.

    An index becomes *stale* once its item's first row is overwritten. Reading a stale index gives a
    masked item, and writing to it has no effect.
    """

    _stream: Array
    _slot: Array
    _lap: Array  # The lap of the ring in which the slot was written. It reveals a stale index.

    @property
    def stream(self) -> Array:
        """The stream of each item, or -1 where the index identifies no item."""
        return self._stream

    @property
    def slot(self) -> Array:
        """The place of each item's first row in the ring buffer of its stream.

        It is the number of rows that were written to the stream before that row, modulo
        `capacity // streams`.
        """
        return self._slot


@struct.dataclass
class Draw:
    """Holds the items that `Buffer.draw` selected, for `Buffer.read` to read.

    It is a pytree of arrays of shape `[B]`, where `B` is the batch size or shape.

    Attributes:
        index: The `Index` of the selected items.
        probability: Each item's chance in one draw, at the time when it was drawn.
        epoch_end: True for the item that ends an epoch of `WithoutReplacement`.
    """

    index: Index
    probability: Array
    epoch_end: Array


class Memory(NamedTuple):
    """Says how many bytes a full buffer takes, over all its devices and processes.

    `Buffer.memory` returns it.

    Attributes:
        device: The bytes of the state's arrays.
        host: The bytes of host memory. With `Host` that includes the steps that have left the
            device. With `Host` and `Disk` it includes the table that locates those steps, and with
            `Disk` the steps that are waiting to be written.
        disk: The bytes of the files that `Disk` writes.
    """

    device: int
    host: int
    disk: int


class Transition(NamedTuple):
    """Holds a batch of n-step transitions. It is `batch.data` with the `Transitions` view.

    Each transition starts at some step `t` and covers `k` steps. Its n-step target is
    `reward + discount * value(next)`.

    Attributes:
        first: The step `t`, in the structure of the example.
        next: The row `t + k`, in the same structure. After a termination it is the closing row, or
            the episode's last step if there is no closing row.
        reward: The discounted sum of the `k` rewards.
        discount: The factor for the value of `next`. It is `gamma ** k`, times the steps' own
            discounts if the view has any. After a termination it is 0.
        steps: The number `k`. It is `n`, or fewer at the end of an episode.
    """

    first: Any
    next: Any
    reward: Any
    discount: Any
    steps: Array


@struct.dataclass
class Batch:
    """Holds sampled items, with their masks, episode flags and probabilities.

    In the shapes below, `B` is the batch size or shape. `L` is the length of a slice or episode,
    and only the views `Slices` and `Episodes` have that axis.

    Attributes:
        data: The steps, in the structure of the example, with leaves of shape `[B, ...]` or
            `[B, L, ...]`. With the `Transitions` view it is a `Transition`. It is zero wherever
            `mask` is false.
        mask: Where `data` is real, of shape `[B]` or `[B, L]`. It is false for padding, and for
            items that the buffer could not supply.
        terminated: The `terminated` flag that was added with each step, shaped like `mask`.
        truncated: The `truncated` flag that was added with each step, shaped like `mask`. It is
            false if the step also terminated.
        first: True at the first step of an episode, shaped like `mask`.
        final: True at a closing row, which holds an episode's last observation. It is shaped like
            `mask`.
        index: An `Index` of shape `[B]` that identifies each item, for `read`, `update`,
            `update_priorities` and `sample_future`. It becomes stale once the item's first row is
            overwritten.
        probability: Each item's chance in one draw, of shape `[B]`. It is 0 where the buffer
            supplied no item.
        epoch_end: True for the item that ends an epoch of `WithoutReplacement`, of shape `[B]`.
        inside: With the `Windows` view, where each offset stayed within the episode. It is nested
            like `data`, with bools of shape `[B, K]` for each leaf that was read at `K` offsets,
            and `None` for the other leaves. With any other view it is `None`.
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
    inside: Any = None

    @_xla.explicit_transfers
    def weights(self, beta: chex.Numeric) -> Array:
        """Computes the importance weights that correct the bias of prioritized sampling.

        Multiply each item's loss by its weight. The weights are `probability ** -beta`, scaled so
        that the largest in each batch is 1 (Schaul et al. 2016, section 3.4).

        Args:
            beta: How much of the bias to correct, from 0 for none to 1 for all. It may be traced.

        Returns:
            The weights, of shape `[B]`. They are 0 where the buffer supplied no item.
        """
        supplied = self.probability > 0
        chance = jnp.where(supplied, self.probability, 1.0)
        ratio = jnp.min(chance, axis=-1, keepdims=True) / chance
        return jnp.where(supplied, ratio ** jnp.asarray(beta, np.float32), 0.0)

    def _table(self) -> _display.LeafTable:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        # The index's three private arrays have one shape, so the table shows them as one line.
        fields["index"] = getattr(self.index, "_slot", self.index)
        return _display.LeafTable("Batch", _display.rows(fields))

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
