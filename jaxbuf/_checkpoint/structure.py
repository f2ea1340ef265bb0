"""Describes a step's structure as JSON, and rebuilds steps and buffers from their JSON."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import FrozenDict

from jaxbuf._buffer import Buffer
from jaxbuf._samplers.base import Sampler
from jaxbuf._step.spec import LeafPath, Spec, show
from jaxbuf._views.episodes import Episodes
from jaxbuf._views.slices import Slices
from jaxbuf._views.stack import Stack
from jaxbuf._views.steps import Steps
from jaxbuf._views.transitions import Transitions, unsaved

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


def nested_by_path(paths: list[list[str]]) -> Any:
    """Returns dicts that hold each path's position at that path, and keep the paths' order."""
    if paths == [[]]:
        return 0

    def nest(items: list[tuple[list[str], int]]) -> Any:
        if not items[0][0]:
            ((_, position),) = items
            return position
        groups = collections.defaultdict(list)
        for (key, *rest), position in items:
            groups[key].append((rest, position))
        kind = dict if list(groups) == sorted(groups) else collections.OrderedDict
        return kind((key, nest(group)) for key, group in groups.items())

    return nest([(path, position) for position, path in enumerate(paths)])


def path_named(name: str, manifest: dict[str, Any]) -> LeafPath:
    """Returns the path that a description spells as `name`. A key may hold a slash itself."""
    paths = (tuple(x["path"][:n]) for x in manifest["leaves"] for n in range(len(x["path"]) + 1))
    return max((x for x in paths if show(x) == name), key=len, default=(name,))


def buffer_of(manifest: dict[str, Any]) -> Buffer:
    """Returns a buffer on one device with the saved rings, view and sampler."""
    config = manifest["buffer"]
    view, sampler = _view(config["view"], manifest), _sampler(config["sampler"])
    return Buffer(config["capacity"], streams=config["streams"], view=view, sampler=sampler)


def _view(config: dict[str, Any], manifest: dict[str, Any]) -> Any:
    # The type can be that of a user's subclass, so the arguments tell the kind.
    kind = next((view for key, view in _VIEWS.items() if key in config), Steps)
    arguments = {name: value for name, value in config.items() if name != "type"}
    arguments["stack"] = {path_named(k, manifest): Stack(**x) for k, x in config["stack"].items()}
    for name in arguments.keys() & {"reward", "discount"}:
        path = path_named(config[name], manifest) if isinstance(config[name], str) else None
        arguments[name] = unsaved if path is None else path[0] if len(path) == 1 else path
    return kind(**arguments)


def _sampler(config: dict[str, Any]) -> Any:
    kinds: Any = {x.__name__: x for x in reversed(Sampler.__subclasses__())}
    arguments = {k: _sampler(x) if isinstance(x, dict) else x for k, x in config.items()}
    return kinds[arguments.pop("type")](**arguments)
