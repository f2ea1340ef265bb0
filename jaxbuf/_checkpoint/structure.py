"""Describes a step's structure as JSON, and rebuilds steps and buffers from their JSON."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import FrozenDict

from jaxbuf._buffer import Buffer
from jaxbuf._samplers.base import Sampler
from jaxbuf._step.spec import Spec
from jaxbuf._views.episodes import Episodes
from jaxbuf._views.slices import Slices
from jaxbuf._views.stack import Stack
from jaxbuf._views.steps import Steps
from jaxbuf._views.transitions import Transitions

KEY_KINDS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "frozen_dict": FrozenDict,
}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_VIEWS = {"length": Slices, "max_length": Episodes, "n": Transitions}


def describe_leaves(spec: Spec) -> list[dict[str, Any]]:
    return [
        {"path": list(x.path), "shape": list(x.shape), "dtype": str(x.dtype), "bytes": x.nbytes}
        for x in spec.leaves
    ]


def like(leaf: dict[str, Any]) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype of one entry of `describe_leaves`."""
    kind = KEY_KINDS.get(leaf["dtype"])
    dtype = jax.random.key(0, impl=kind).dtype if kind else jnp.dtype(leaf["dtype"])
    return jax.ShapeDtypeStruct(tuple(leaf["shape"]), dtype)


def describe_nesting(spec: Spec) -> Any:
    """Returns a step's nesting as JSON, or None if only a pickle could name a container in it."""
    try:
        return _to_json(spec.positions())
    except TypeError:
        return None


def _to_json(node: Any) -> Any:
    if node is None or type(node) is int:
        return node
    for name, kind in _MAPPINGS.items():
        if type(node) is kind and all(type(key) in (str, int) for key in node):
            return {name: [[key, _to_json(value)] for key, value in node.items()]}
    if type(node) in _SEQUENCES.values():
        return {type(node).__name__: [_to_json(value) for value in node]}
    raise TypeError(type(node))


def nesting(node: Any) -> Any:
    """Inverts `describe_nesting`: returns a step whose leaves are their own positions."""
    if not isinstance(node, dict):
        return node
    ((kind, items),) = node.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({key: nesting(value) for key, value in items})
    return _SEQUENCES[kind](map(nesting, items))


def buffer_of(config: dict[str, Any]) -> Buffer:
    """Builds an unsharded buffer from its saved description, which checks the arguments too."""
    view, sampler = _part(config["view"]), _part(config["sampler"])
    return Buffer(config["capacity"], streams=config["streams"], view=view, sampler=sampler)


def _part(config: dict[str, Any]) -> Any:
    arguments = dict(config)
    name = arguments.pop("type")
    if "stack" not in arguments:
        kind: Any = {x.__name__: x for x in Sampler.__subclasses__()}[name]
    else:  # A view. Its name can be that of a user's subclass, so its arguments tell its kind.
        kind = next((view for key, view in _VIEWS.items() if key in arguments), Steps)
        arguments["stack"] = {path: Stack(**x) for path, x in arguments["stack"].items()}
    if arguments.get("fallback") is not None:
        arguments["fallback"] = _part(arguments["fallback"])
    if arguments.get("reward", "") is None:
        arguments["reward"] = _unknown_reward
    if arguments.get("discount") is True:
        arguments["discount"] = _unknown_reward
    return kind(**arguments)


def _unknown_reward(step: Any) -> Any:
    raise ValueError("The reward or the discount was a function, which a checkpoint does not hold.")
