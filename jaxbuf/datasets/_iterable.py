"""Any iterable of episodes, each of which is a pytree of arrays with a leading time axis."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxbuf._buffer import Buffer
from jaxbuf._state import State
from jaxbuf._step import checks, tensors
from jaxbuf._step.spec import LeafPath, show
from jaxbuf._views.base import View
from jaxbuf._views.windows import Windows
from jaxbuf.datasets import _source_leaves
from jaxbuf.datasets._episodes import SavedEpisode
from jaxbuf.datasets._loader import Loader, StepsTransform
from jaxbuf.datasets._selection import Selection
from jaxbuf.datasets._source_leaves import SourceLeaf

Terminated = bool | Callable[[Any], Any]


def load_episodes(
    buffer: Buffer,
    source: Iterable[Any],
    state: State | None = None,
    *,
    terminated: Terminated = False,
    final: Any = (),
    episodes: Iterable[int] | None = None,
    transform: StepsTransform | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> State:
    """Adds episodes from any iterable to a buffer.

    An episode of `T` steps is a pytree of `[T, ...]` arrays, and its steps are stored with that
    structure. The arrays may be NumPy's, JAX's, h5py's or zarr's, or anything with `__array__`.
    A group of h5py or zarr counts as a dict. Each episode goes to the emptiest stream, without
    being split. Episodes without steps are skipped.

    If `source` is a list or a tuple, the episodes' shapes and sizes are checked before anything is
    written. Any other source is gone through once, and each episode is copied before the next is
    asked for. So a generator may reuse its arrays, or close an episode's file.

    Args:
        buffer: The buffer to load into.
        source: The episodes, such as a list or a generator.
        state: As for `load_minari`. None makes a new state from the data.
        terminated: Whether the episodes terminated. Give one bool for all, or a function that gets
            an episode as `source` gave it and returns a bool. The others end as truncated.
        final: The leaves that have `T + 1` rows, such as `["obs"]`. Their last row becomes a
            closing row, which has zeros in the other leaves and which a buffer with the view
            `Steps()` drops. Name a nested leaf by a tuple of keys.
        episodes: The numbers of the episodes to load, counted from 0 in the order of `source`. By
            default all are loaded. Nothing is taken from `source` after the last of them.
        transform: A function that changes the steps before they are stored, as for `load_minari`.
        overwrite: Whether new steps may overwrite the oldest ones once a stream is full.
        progress: Whether to show a progress bar, as for `load_minari`.

    Returns:
        The state with the loaded steps in it.

    Raises:
        TypeError: If a leaf holds text or other objects, and `transform` does not replace them.
        ValueError: If the leaves' shapes disagree or the data is damaged, or if the data does not
            fit and `overwrite` is false.

    Examples:
        >>> source = ({"obs": np.arange(n + 1.0), "action": np.ones(n)} for n in (3, 5))
        >>> buffer = jaxbuf.Buffer(60, view=jaxbuf.Slices(1))
        >>> state = jaxbuf.datasets.load_episodes(buffer, source, final=["obs"])
        >>> int(buffer.size(state))  # 8 steps and 2 closing rows.
        10
    """
    loader = Loader(buffer, state, transform, overwrite, progress)
    _check_source(source)
    selection = Selection(episodes)
    converter = _Converter(terminated, final, transform, buffer.view)

    def selected() -> Iterator[tuple[str, Any]]:
        for number, episode in selection.pick(loader.interruptibly(_take(source)), "the source"):
            yield f"Episode {number}", episode

    if isinstance(source, list | tuple):
        rehearsal = (converter.measure(*x) for x in selected())
        converted = (converter.convert(*x, detach=False) for x in selected())
        return loader.load_rehearsed(filter(None, rehearsal), filter(None, converted))
    converted = (converter.convert(*x, detach=True) for x in selected())
    return loader.load(([episode] for episode in filter(None, converted)), None)


def _check_source(source: Any) -> None:
    """Refuses a `source` that cannot be iterated, or whose elements would be keys or letters."""
    expected = "`source` must be an iterable of episodes, such as a list or a generator"
    if _source_leaves.is_group(source):
        raise TypeError(
            f"{expected}; got a {type(source).__name__} with keys. If it is one episode, pass "
            "[source]. If each key holds an episode, pass a list of its values."
        )
    if isinstance(source, str | bytes | os.PathLike):
        raise TypeError(f"{expected}; got {source!r:.80}. Open the data, and pass its episodes.")
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        fix = " Call the function, and pass its result." if callable(source) else ""
        raise TypeError(f"{expected}; got {source!r:.80}.{fix}")


def _take(source: Iterable[Any]) -> Iterator[Any]:
    """Yields the episodes of `source`. Its own errors pass through, with the episode's number."""
    episodes = iter(source)
    for number in itertools.count():
        try:
            episode = next(episodes)
        except StopIteration:
            return
        except Exception as error:
            error.add_note(f"The source raised this error when it was asked for episode {number}.")
            raise
        yield episode


class _Converter:
    """Checks the episodes of one load, and converts them. It gives None for those without steps."""

    def __init__(
        self, terminated: Terminated, final: Any, transform: StepsTransform | None, view: View
    ) -> None:
        if not callable(terminated) and not isinstance(terminated, bool | np.bool_):
            raise TypeError(
                "`terminated` must be True, False or a function of an episode, such as "
                f"lambda episode: episode['done'][-1]; got {terminated!r:.80}."
            )
        self._terminated = terminated
        self._final = checks.leaf_paths("`final`", final)
        self._transform = transform
        self._read_when_closing = view.final if isinstance(view, Windows) else ()
        self._first: tuple[str, dict[LeafPath, tuple[int, ...]]] | None = None
        """The name of the first episode with steps, and the shape of a row in each leaf."""

    def measure(self, name: str, episode: Any) -> SavedEpisode | None:
        """Returns the episode for a rehearsal, which does not ask how it ends."""
        return self._checked(name, episode, detach=False)

    def convert(self, name: str, episode: Any, detach: bool) -> SavedEpisode | None:
        """Returns the episode to be written. With `detach`, it holds a copy of all the rows."""
        saved = self._checked(name, episode, detach)
        if saved is None:
            return None
        return saved._replace(terminated=self._terminates(name, episode))

    def _checked(self, name: str, episode: Any, detach: bool) -> SavedEpisode | None:
        leaves, tree = _source_leaves.flatten(name, episode)
        _check_time_axes(name, leaves, episode)
        if not any(leaf.shape[0] for leaf in leaves):
            return None
        steps = self._count_steps(name, leaves)
        if not steps:
            return None
        if detach:
            for leaf in leaves:
                leaf.detach()

        def read(begin: int, end: int) -> Any:
            return tree.unflatten(leaf.read(begin, end) for leaf in leaves)

        if self._transform is None:
            _check_numbers(leaves)
            self._check_like_first(name, leaves)
            self._check_closing_row(leaves)
        elif not all(leaf.has_numbers for leaf in leaves):
            transformed, _ = _source_leaves.flatten(name, self._transform(read(0, 1)))
            _check_numbers(transformed)
        return SavedEpisode(steps, False, bool(self._final), read, name)

    def _count_steps(self, name: str, leaves: list[SourceLeaf]) -> int:
        """Returns the number of steps, after checking that all leaves agree on it."""
        for prefix in self._final:
            if not any(_is_under(leaf.path, prefix) for leaf in leaves):
                raise ValueError(
                    f"{name} lacks '{show(prefix)}', which `final` names. Its leaves are: "
                    f"{', '.join(show(leaf.path) for leaf in leaves)}. Name a nested leaf by "
                    "a tuple of keys."
                )
        leader, *others = leaves
        steps = leader.shape[0] - self._is_final(leader)
        for leaf in others:
            if leaf.shape[0] - self._is_final(leaf) != steps:
                raise ValueError(
                    f"{name} has {self._describe(leader)}, but {self._describe(leaf)}. Every "
                    "leaf needs one row for each step, and those that `final` names need one more."
                )
        return steps

    def _check_closing_row(self, leaves: list[SourceLeaf]) -> None:
        """Refuses a closing row from which `Windows` would read zeros as if they were data."""
        for leaf in leaves if self._final else ():
            is_read = any(_is_under(leaf.path, prefix) for prefix in self._read_when_closing)
            if is_read and not self._is_final(leaf):
                raise ValueError(
                    f"The view's `final` lets '{show(leaf.path)}' read closing rows, but the "
                    "loader's `final` does not name it, so it would read zeros there. Name the "
                    "leaf in both, or take it out of the view's."
                )

    def _is_final(self, leaf: SourceLeaf) -> bool:
        return any(_is_under(leaf.path, prefix) for prefix in self._final)

    def _describe(self, leaf: SourceLeaf) -> str:
        named = ", which `final` names" if self._is_final(leaf) else ""
        return f"shape {leaf.shape} in '{show(leaf.path)}'{named}"

    def _check_like_first(self, name: str, leaves: list[SourceLeaf]) -> None:
        """Refuses an episode whose leaves or rows differ from those of the first."""
        shapes = {leaf.path: leaf.shape[1:] for leaf in leaves}
        if self._first is None:
            self._first = (name.lower(), shapes)
        first, expected = self._first
        fix = "All steps must be alike. Make them so in the source, or with `transform`."
        for path in expected | shapes:
            leaf = f"the leaf '{show(path)}'"
            if path not in shapes:
                raise ValueError(f"{name} lacks {leaf}, which {first} has. {fix}")
            if path not in expected:
                raise ValueError(f"{name} has {leaf}, which {first} lacks. {fix}")
            if shapes[path] != expected[path]:
                raise ValueError(
                    f"{name} has rows of shape {shapes[path]} in {leaf}, but {first} has "
                    f"{expected[path]}. {fix}"
                )

    def _terminates(self, name: str, episode: Any) -> bool:
        """Returns whether the episode terminated, after checking the answer of a function."""
        if not callable(self._terminated):
            return bool(self._terminated)
        try:
            answer = self._terminated(episode)
        except Exception as error:
            error.add_note(f"`terminated` raised this error for {name.lower()}.")
            raise
        flag = np.asarray(jax.device_get(tensors.as_numpy(answer)))
        if flag.size != 1 or flag.item() not in (0, 1):
            raise ValueError(
                f"`terminated` must return one bool for an episode, such as episode['done'][-1], "
                f"but for {name.lower()} it returned {answer!r:.80}."
            )
        return bool(flag.item())


def _is_under(path: LeafPath, prefix: LeafPath) -> bool:
    return path[: len(prefix)] == prefix


def _check_time_axes(name: str, leaves: list[SourceLeaf], episode: Any) -> None:
    """Refuses an episode that is not made of arrays with a leading axis."""
    expected = "An episode must be a pytree of [T, ...] arrays, such as a dict of them."
    if not leaves:
        raise ValueError(f"{name} has no arrays: it is {episode!r:.80}. {expected}")
    for leaf in leaves:
        if leaf.shape:
            continue
        if not leaf.path:
            raise TypeError(f"{name} is {episode!r:.80}. {expected}")
        _check_numbers([leaf])
        raise ValueError(
            f"{name} has {leaf.label}, which is a single number. {expected} Stack a list of "
            "steps into such arrays, and repeat a value that holds for a whole episode."
        )


def _check_numbers(leaves: list[SourceLeaf]) -> None:
    for leaf in leaves:
        if not leaf.has_numbers:
            raise leaf.refusal()
