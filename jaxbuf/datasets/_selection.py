"""The argument `episodes=` of the loaders, which names the episodes to load by their numbers."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxbuf._step import tensors

T = TypeVar("T")

_EXPECTED = "`episodes` must hold the numbers of episodes, such as range(10) or [0, 3]"


class Selection:
    """A checked `episodes=`, where None stands for all episodes.

    Episodes are counted from 0 in the data's order. They are loaded in that order, whatever the
    order of the numbers.
    """

    def __init__(self, episodes: Iterable[int] | None) -> None:
        self._numbers = None if episodes is None else _ascending(episodes)

    @property
    def takes_all(self) -> bool:
        """Whether `episodes=` was left out."""
        return self._numbers is None

    def numbers(self, count: int, what: object = "the dataset") -> Sequence[int]:
        """Returns the selected numbers in ascending order, where `what` has `count` episodes."""
        if self._numbers is None:
            return range(count)
        if self._numbers[-1] >= count:
            raise _too_few(self._numbers[-1], count, what)
        return self._numbers

    def pick(self, episodes: Iterable[T], what: object = "the dataset") -> Iterator[tuple[int, T]]:
        """Yields the selected ones among all `episodes` of `what`, each after its number.

        It takes nothing from `episodes` after the last selected one, and raises if they end sooner.
        """
        wanted = itertools.count() if self._numbers is None else iter(self._numbers)
        next_wanted = next(wanted, None)
        count = 0
        for episode in episodes:
            if count == next_wanted:
                yield count, episode
                next_wanted = next(wanted, None)
            if next_wanted is None:
                return
            count += 1
        self.numbers(count, what)


def _ascending(episodes: Any) -> Sequence[int]:
    """Returns the numbers in `episodes` in ascending order, after checking them."""
    numbers: Sequence[int]
    if isinstance(episodes, range):
        numbers = episodes if episodes.step > 0 else episodes[::-1]
    else:
        numbers = sorted(_integers(episodes))
        for earlier, later in itertools.pairwise(numbers):
            if earlier == later:
                raise ValueError(f"`episodes` has {later} more than once. Name each episode once.")
    if not numbers:
        raise ValueError("`episodes` is empty. Name at least one episode, or pass None for all.")
    if numbers[0] < 0:
        raise ValueError(f"`episodes` has {numbers[0]}, but episodes are counted from 0.")
    return numbers


def _integers(episodes: Any) -> Iterator[int]:
    """Yields the elements of `episodes` as Python's integers, and refuses all other elements."""
    elements = _as_python(episodes)
    if isinstance(elements, str | bytes) or not isinstance(elements, Iterable):
        raise TypeError(f"{_EXPECTED}; got {episodes!r:.80}.")
    for element in map(_as_python, elements):
        if isinstance(element, bool):
            raise TypeError(f"{_EXPECTED}; got booleans. For a mask, pass np.flatnonzero(mask).")
        if not isinstance(element, int):
            raise TypeError(f"{_EXPECTED}, but it has {element!r:.80}.")
        yield element


def _as_python(value: Any) -> Any:
    """Returns an array or a tensor as Python's numbers, and anything else as it is."""
    if not hasattr(value, "__array__"):
        return value
    return np.asarray(jax.device_get(tensors.as_numpy(value))).tolist()


def _too_few(number: int, count: int, what: object) -> ValueError:
    """Returns the error for an episode that the data does not have."""
    has = "1 episode" if count == 1 else f"{count:,} episodes"
    return ValueError(f"`episodes` has {number}, but {what} has {has}, counted from 0.")
