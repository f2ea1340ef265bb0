"""The view in which each leaf has time offsets of its own."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbuf import _xla
from jaxbuf._step import checks
from jaxbuf._step.spec import LeafPath, Spec, show
from jaxbuf._timeline.ring import FIRST, LAST, TERMINATED, TRUNCATED, has
from jaxbuf._timeline.starts import EpisodeRule, EpisodeSoFar, ItemShape
from jaxbuf._views.base import ItemData, Overrides, View
from jaxbuf._views.reader import ItemReader, LeafWindow

MAX_OFFSET = 1 << 16
"""An item reads the marks of all rows between its outermost offsets, so those must stay near."""

Offsets = tuple[int, ...]


class _Reach(NamedTuple):
    """Says which rows a leaf reads. Leaves with an equal reach share one request."""

    offsets: Offsets
    reads_closing_row: bool


@dataclasses.dataclass(frozen=True)
class Windows(View):
    """A view in which each item is a step, and each leaf is read at its own offsets in time.

    Use it for action chunks and observation histories. A leaf that `offsets` names has the shape
    `[B, K, ...]` in `batch.data`, where `K` is its number of offsets. Every other leaf is read at
    the item's own step, and has the shape `[B, ...]`. No other rows of a leaf are read.

    `batch.inside` says which offsets stayed within the episode. `batch.terminated` and
    `batch.truncated` say how the episode ends, if its last step is within the largest offset.

    Every step starts an item, once each row that it needs is stored or is known to lie outside its
    episode. So the newest steps of a running episode wait for the steps after them, and a step
    whose earlier rows were overwritten starts no item.

    Args:
        offsets: Maps leaves to lists of offsets, in steps from the item's own. The offsets may be
            negative, come in any order and have gaps. Name a nested leaf by a tuple of keys. A key
            that holds several leaves gives all of them its offsets.
        fill: What an offset outside the episode gives: with `"edge"` the episode's nearest step,
            and with `"zeros"` zeros.
        final: The leaves that may read an episode's closing row, such as `["obs"]`. For the other
            leaves the episode ends at its last step, because a closing row's action is zero.

    Examples:
        >>> view = jaxbuf.Windows({"image": [-1, 0], "action": range(50)})
        >>> buffer = jaxbuf.Buffer(100_000, view=view)
    """

    offsets: Any
    _: dataclasses.KW_ONLY
    fill: str = "edge"
    final: Any = ()

    stack = ()  # Negative offsets take the place of frame stacks.

    def __post_init__(self) -> None:
        checks.one_of("Windows' fill", self.fill, "edge", "zeros")
        final = checks.leaf_paths("Windows' final", self.final)
        checks.settle(self, offsets=_freeze(self.offsets), final=final)

    def _shape(self) -> ItemShape:
        offsets = [0, *(offset for _, own in self.offsets for offset in own)]
        ahead = max(offsets)

        def starts(episode: EpisodeSoFar) -> Array:
            steps = episode.rows - episode.closed.astype(np.int32)
            return jnp.where(episode.ended, steps, jnp.maximum(steps - ahead, 0))

        rule = EpisodeRule(starts, waiting=lambda rows: ahead)
        return ItemShape(lookback=-min(offsets), span=ahead + 1, episodes=rule)

    def _check(self, spec: Spec) -> None:
        self._reaches(spec)

    def _reaches(self, spec: Spec) -> dict[int, _Reach]:
        """Returns the reach of each named leaf. Of two paths to a leaf, the longer decides."""
        closing = {i for path in self.final for i in spec.find(path, "Windows' final")}
        return {
            i: _Reach(offsets, i in closing)
            for path, offsets in self.offsets
            for i in spec.find(path, "Windows' offsets")
        }

    def _read(self, reader: ItemReader, overrides: Overrides) -> ItemData:
        item = self._shape()
        valid = reader.valid
        marks = reader.marks(item.span)
        first_step = -_first_with(reader.marks_backwards(item.lookback + 1), FIRST)
        last_step = _first_with(marks, TERMINATED | TRUNCATED)
        last_row = _first_with(marks, LAST)

        reaches = self._reaches(reader.spec)
        leaves_of: dict[_Reach | None, list[int]] = {}
        for i in reader.wanted:
            leaves_of.setdefault(reaches.get(i), []).append(i)
        windows = []
        inside: dict[int, Array] = {}
        for reach, leaves in leaves_of.items():
            if reach is None:
                windows.append(LeafWindow(tuple(leaves), None, valid[:, None]))
                continue
            offsets = np.array([reach.offsets], np.int32)
            end = last_row if reach.reads_closing_row else last_step
            nearest = jnp.clip(offsets, first_step, end)
            within = (nearest == offsets) & valid[:, None]
            mask = (
                within if self.fill == "zeros" else jnp.broadcast_to(valid[:, None], within.shape)
            )
            windows.append(LeafWindow(tuple(leaves), nearest, mask))
            inside |= dict.fromkeys(leaves, within)

        is_last_step = _xla.iota(item.span)[None] == last_step
        ending = jnp.max(_xla.where_rows(is_last_step, marks & (TERMINATED | TRUNCATED)), axis=1)
        flags = _xla.where_rows(valid, ending | marks[:, 0] & FIRST)
        data = reader.leaves_in(windows)
        return ItemData(reader.spec.partial(data), valid, flags, reader.spec.partial(inside))

    def _describe(self) -> dict[str, Any]:
        return {
            "type": type(self).__name__,
            "offsets": {show(path): list(offsets) for path, offsets in self.offsets},
            "fill": self.fill,
            "final": [show(path) for path in self.final],
        }


def _first_with(marks: Array, flags: int) -> Array:
    """Returns as `[N, 1]` the position of the first of `[N, L]` marks with a flag, or else L."""
    length = marks.shape[1]
    positions = jnp.where(has(marks, flags), _xla.iota(length)[None], length)
    return jnp.min(positions, axis=1, keepdims=True)


def _freeze(offsets: Any) -> tuple[tuple[LeafPath, Offsets], ...]:
    """Checks the argument `offsets`, and returns it as sorted pairs, which can be hashed."""
    are_pairs = isinstance(offsets, tuple) and all(
        isinstance(x, tuple) and len(x) == 2 for x in offsets
    )
    if not are_pairs and not isinstance(offsets, Mapping):
        raise TypeError(
            "Windows' offsets map leaves to lists of offsets, such as {'action': range(50)}; got "
            f"{offsets!r:.80}."
        )
    frozen = {}
    for name, own in dict(offsets).items():
        path = checks.leaf_path("Windows' offsets", name)
        frozen[path] = _offsets_of(show(path), own)
    return tuple(sorted(frozen.items()))


def _offsets_of(leaf: str, offsets: Any) -> Offsets:
    is_scalar = getattr(offsets, "shape", None) == ()
    if is_scalar or not isinstance(offsets, Iterable) or isinstance(offsets, str | set | Mapping):
        raise TypeError(
            f"The offsets of '{leaf}' must be a list of integers, such as [-1, 0] or range(50); "
            f"got {offsets!r:.80}."
        )
    name = f"An offset of '{leaf}'"
    checked = tuple(checks.integer(name, x, -MAX_OFFSET, MAX_OFFSET) for x in offsets)
    if not checked:
        raise ValueError(
            f"'{leaf}' has no offsets. Give it at least one. To read without that leaf, pass "
            "leaves= to sample."
        )
    return checked
