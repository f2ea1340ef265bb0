"""Describes a step's structure as JSON, and rebuilds steps and buffers from their JSON.

The functions that rebuild raise `Nonsense` if the JSON is invalid.
"""

import collections
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import FrozenDict

from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint.format import ARGUMENT_ERRORS, field, need, refusing
from jaxbuf._samplers.base import Sampler
from jaxbuf._step.spec import LeafPath, Spec, show
from jaxbuf._views.episodes import Episodes
from jaxbuf._views.slices import Slices
from jaxbuf._views.stack import Stack
from jaxbuf._views.steps import Steps
from jaxbuf._views.transitions import Transitions, unsaved
from jaxbuf._views.windows import Windows

KEY_KINDS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "frozen_dict": FrozenDict,
}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_VIEWS = {"length": Slices, "max_length": Episodes, "n": Transitions}
"""For each view but `Steps`, an argument that only this view has."""


def describe_leaves(spec: Spec) -> list[dict[str, Any]]:
    """Returns the manifest's list of leaves."""
    return [
        {"path": list(x.path), "shape": list(x.shape), "dtype": str(x.dtype), "bytes": x.nbytes}
        for x in spec.leaves
    ]


def like(leaf: dict[str, Any]) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype of one leaf from `describe_leaves`."""
    kind = KEY_KINDS.get(leaf["dtype"])
    if kind is None and leaf["dtype"].startswith("key<"):
        raise ValueError(
            f"The checkpoint's leaf '{show(leaf['path'])}' holds {leaf['dtype']}, which is not one "
            "of JAX's own kinds of key. Use jaxbuf.restore, with an example that has such a key."
        )
    if kind is None:
        return jax.ShapeDtypeStruct(tuple(leaf["shape"]), jnp.dtype(leaf["dtype"]))
    key = jax.eval_shape(lambda: jax.random.key(0, impl=kind))
    return jax.ShapeDtypeStruct(tuple(leaf["shape"]), key.dtype)


def describe_nesting(spec: Spec) -> Any:
    """Returns a step's nesting as JSON, or None if it has a container that JSON cannot name."""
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
    need(len(node) == 1, "its structure has a node that is not one container")
    (kind,) = node
    items = field(node, kind, list)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(nesting, items))
    need(kind in _MAPPINGS, f"its structure has the unknown container {kind!r:.40}")
    for item in items:
        is_pair = type(item) is list and len(item) == 2
        need(is_pair and type(item[0]) in (str, int), "its structure has an item without a key")
    return _MAPPINGS[kind]({key: nesting(value) for key, value in items})


def nested_by_path(paths: list[list[str]]) -> Any:
    """Returns dicts that hold each path's position at that path, and keep the paths' order."""

    def nest(items: list[tuple[list[str], int]]) -> Any:
        if not all(path for path, _ in items):
            need(len(items) == 1, "the path of one leaf begins with that of another")
            return items[0][1]
        groups = collections.defaultdict(list)
        for (key, *rest), position in items:
            groups[key].append((rest, position))
        kind = dict if list(groups) == sorted(groups) else collections.OrderedDict
        return kind((key, nest(group)) for key, group in groups.items())

    with refusing(RecursionError):
        return nest([(path, position) for position, path in enumerate(paths)])


def path_named(name: str, manifest: dict[str, Any]) -> LeafPath:
    """Returns the path of the leaf or subtree that the manifest's settings call `name`.

    Splitting `name` at its slashes would not do, because a key may itself hold a slash.
    """
    paths = (tuple(x["path"][:n]) for x in manifest["leaves"] for n in range(len(x["path"]) + 1))
    return max((x for x in paths if show(x) == name), key=len, default=(name,))


def buffer_of(manifest: dict[str, Any]) -> Buffer:
    """Returns a buffer on one device with the saved rings, view and sampler."""
    config = manifest["buffer"]
    capacity = field(config, "capacity")
    streams = field(config, "streams")
    view = _view(field(config, "view", dict), manifest)
    with refusing(RecursionError):
        sampler = _sampler(field(config, "sampler", dict))
    with refusing(*ARGUMENT_ERRORS):
        return Buffer(capacity, streams=streams, view=view, sampler=sampler)


def _view(config: dict[str, Any], manifest: dict[str, Any]) -> Any:
    """Rebuilds a view. Its functions were not saved, so `unsaved` takes their place."""
    # The type can be that of a user's subclass, so the arguments tell the kind.
    if "offsets" in config:
        return _windows(config, manifest)
    kind = next((view for key, view in _VIEWS.items() if key in config), Steps)
    arguments = {name: value for name, value in config.items() if name != "type"}
    arguments["stack"] = {}
    for name, options in field(config, "stack", dict).items():
        path = path_named(name, manifest)
        with refusing(*ARGUMENT_ERRORS):
            arguments["stack"][path] = Stack(**options)
    for name in arguments.keys() & {"reward", "discount"}:
        if isinstance(config[name], str):
            path = path_named(config[name], manifest)
            arguments[name] = path[0] if len(path) == 1 else path
        elif name == "reward" and config[name] is False:
            arguments[name] = None
        else:
            arguments[name] = unsaved
    with refusing(*ARGUMENT_ERRORS):
        return kind(**arguments)


def _windows(config: dict[str, Any], manifest: dict[str, Any]) -> Windows:
    saved = field(config, "offsets", dict)
    offsets = {path_named(name, manifest): own for name, own in saved.items()}
    final = [path_named(name, manifest) for name in field(config, "final", list)]
    fill = field(config, "fill")
    with refusing(*ARGUMENT_ERRORS):
        return Windows(offsets, fill=fill, final=final)


def _sampler(config: dict[str, Any]) -> Any:
    """Rebuilds a sampler, and any sampler among its arguments."""
    kinds: Any = {x.__name__: x for x in reversed(Sampler.__subclasses__())}
    name = field(config, "type", str)
    need(name in kinds, f"its sampler {name!r:.40} is unknown")
    arguments = {k: _sampler(x) if isinstance(x, dict) else x for k, x in config.items()}
    del arguments["type"]
    with refusing(*ARGUMENT_ERRORS):
        return kinds[name](**arguments)
