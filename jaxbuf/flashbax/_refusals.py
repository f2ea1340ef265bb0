"""The errors for Flashbax's names that jaxbuf does not offer. Each says what to use instead."""

from collections.abc import Callable
from typing import NoReturn

_INSTEAD = {
    "experience": "Only a Device state has it. Read steps with "
    "buffer.wrapped.iter_rows(state.wrapped), or with its index and read inside jit. Change them "
    "with its relabel or update.",
    "replace": "Empty it with buffer.wrap(buffer.wrapped.clear(state.wrapped)), and change steps "
    "with buffer.wrapped.relabel or update.",
    "sum_tree_state": "Only a prioritised state on Device has it. For the highest priority, use "
    "buffer.wrapped.stats(state.wrapped).",
    "running_index": "Count stored steps with buffer.wrapped.size(state.wrapped).",
    "set_priorities": "Make it with one of the make_prioritised_ factories.",
    "make_trajectory_queue": "Use jaxbuf.Buffer(..., sampler=jaxbuf.Online(None)).",
    "make_mixer": "Sample each jaxbuf.Buffer, and join the batches with jaxbuf.mix.",
}


def refuse(owner: str, name: str) -> NoReturn:
    raise AttributeError(f"{owner} has no attribute {name!r}. {_INSTEAD.get(name, '')}".strip())


def for_module(module: str) -> Callable[[str], NoReturn]:
    """Returns the `__getattr__` of a module that lacks some of Flashbax's names."""
    return lambda name: refuse(module, name)


def for_missing_module(module: str, factory: str, *classes: str) -> Callable[[str], NoReturn]:
    """Returns the `__getattr__` of a module that has none of Flashbax's names.

    The factory and the classes raise `ImportError`, because `from module import name` drops an
    `AttributeError`'s message. Other names must not, since `pickle` probes every loaded module.
    """

    def missing(name: str) -> NoReturn:
        if name not in (factory, *classes):
            refuse(module, name)
        raise ImportError(f"{module} does not offer {name!r}. {_INSTEAD[factory]}")

    return missing
