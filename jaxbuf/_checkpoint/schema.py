"""Validates a checkpoint's JSON files. Each function raises `Nonsense` for an invalid one.

A document may hold any JSON at all, so each value's type is checked before the value is used.
"""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbuf._arrays.entries import PerRow, PerShard
from jaxbuf._checkpoint import structure
from jaxbuf._checkpoint.format import VERSION, field, integer, need, refusing
from jaxbuf._files import encodings
from jaxbuf._runtime.core import Core
from jaxbuf._runtime.engine import MISPLACED
from jaxbuf._step.row_format import field_name
from jaxbuf._step.spec import is_numeric, path_of

_STEPS_FILE = re.compile(r"steps-[0-9]{5,10}\.npy")
_DTYPE_NAME = re.compile(r"[a-z]{3}[a-z0-9_]*")
_DOCUMENTS = ("replay.json",)


def check_manifest(manifest: dict[str, Any]) -> Core:
    """Checks the manifest, and returns the core of a buffer with its rings, view and sampler."""
    integer("format", field(manifest, "format"), 1, VERSION)
    config = field(manifest, "buffer", dict)
    leaves = field(manifest, "leaves", list)
    need(leaves, "it lists no leaves")
    for leaf in leaves:
        _check_leaf(leaf)
    core = Core(structure.buffer_of(manifest))
    for part in ("view", "sampler"):
        described = core.describe()[part] | {"type": field(config[part], "type", str)}
        need(described == config[part], f"its {part} is incomplete")
    field(config, "storage", dict)
    shards = integer("shards", field(config, "shards"), 1, core.streams)
    need(not core.streams % shards, "its streams do not divide over its shards")
    lanes = manifest.get("lanes", [])
    need(type(lanes) is list and len(lanes) <= 32, "its `lanes` field is not a shape")
    count = math.prod(integer("an axis in `lanes`", x, 1, 2**24) for x in lanes)
    integer("the product of `lanes`", count, 1, 2**24)
    spread = integer("lane_devices", manifest.get("lane_devices", 1), 1, 2**24)
    need(not (lanes[0] if lanes else 1) % spread, "its `lanes` do not divide over `lane_devices`")
    documents = manifest.get("documents", [])
    known = type(documents) is list and all(name in _DOCUMENTS for name in documents)
    need(known, "it lists unknown documents")
    check_nesting(manifest.get("structure"), leaves)
    return core


def _check_leaf(leaf: Any) -> None:
    """Checks one leaf of the manifest: its path, and that its shape and dtype give its bytes."""
    path = field(leaf, "path")
    shape = field(leaf, "shape")
    name = field(leaf, "dtype", str)
    need(
        type(path) is list and all(type(key) is str for key in path), f"{path!r:.80} is not a path"
    )
    need(type(shape) is list and len(shape) <= 64, f"{shape!r:.80} is not a shape")
    count = math.prod(integer("a leaf's axis", size, 0, 2**40) for size in shape)
    nbytes = integer("a leaf's bytes", field(leaf, "bytes"), 0, 2**40)
    if name.startswith("key<"):  # A user may have defined this kind of key, so its size is unknown.
        fits = (nbytes > 0 and nbytes % (4 * count) == 0) if count else nbytes == 0
    else:
        need(_DTYPE_NAME.fullmatch(name), f"{name!r:.80} is not a dtype")
        with refusing(TypeError):
            dtype = jnp.dtype(name)
        need(is_numeric(dtype) and str(dtype) == name, f"{name} is not a dtype")
        fits = nbytes == count * dtype.itemsize
    need(fits, f"a leaf of {name}{shape} does not take {nbytes} bytes")


def check_nesting(described: Any, leaves: list[dict[str, Any]]) -> None:
    """Checks that a saved nesting, if there is one, holds exactly the manifest's `leaves`."""
    if described is not None:
        with refusing(RecursionError):
            step = structure.nesting(described)
        with refusing(TypeError, ValueError):  # JAX cannot sort keys of different types.
            found = jax.tree.leaves_with_path(step)
        paths = [(list(path_of(keys)), integer("a leaf", i, 0, len(leaves))) for keys, i in found]
        expected = [(leaf["path"], i) for i, leaf in enumerate(leaves)]
        need(paths == expected, "its structure does not match the leaves")


def check_listing(listing: dict[str, Any], manifest: dict[str, Any], core: Core) -> None:
    """Checks a shard's `index.json`: the descriptions of its files, and its sampler's values."""
    streams = core.streams // manifest["buffer"]["shards"]
    entries = core.entries(streams)
    integer("size", field(listing, "size"), 0, streams * core.rows)
    names = {"streams", "flags", "segments"}
    names |= {name for name, entry in entries.items() if isinstance(entry, PerRow)}
    arrays = field(listing, "arrays", dict)
    need(arrays.keys() == names, f"its arrays are not {', '.join(sorted(names))}")
    steps = field(listing, "steps", list)
    for description in (*arrays.values(), *steps):
        integer("a file's bytes", field(description, "bytes"), 10, 2**62)
        integer("a file's checksum", field(description, "checksum"), 0, 2**64 - 1)
    for description in steps:
        _check_steps_file(description, [leaf["bytes"] for leaf in manifest["leaves"]])
    need(len({x["file"] for x in steps}) == len(steps), "it lists a file twice")
    values = field(listing, "values", dict)
    integer(MISPLACED, values.get(MISPLACED, 0), 0, 2**32 - 1)
    for name, declared in entries.items():
        if isinstance(declared, PerShard):
            _check_value(name, field(values, name), declared)


def _check_steps_file(description: dict[str, Any], sizes: list[int]) -> None:
    """Checks the description of a steps file. `sizes` has the bytes of each leaf of a step."""
    name = field(description, "file", str)
    need(_STEPS_FILE.fullmatch(name), f"{name!r:.80} is not the name of a steps file")
    leaves = field(description, "leaves", list)
    width = sum(sizes[integer(f"a leaf of {name}", i, 0, len(sizes) - 1)] for i in leaves)
    need(len(set(leaves)) == len(leaves), f"{name} repeats a leaf")
    rows = integer(f"rows of {name}", field(description, "rows"), 1, 2**31 - 1)
    integer(f"block_rows of {name}", field(description, "block_rows"), 0, rows)
    fits = encodings.described_by(description).fits_size(rows, width, description["bytes"])
    need(fits, f"{rows} rows of {width} bytes do not make {name}")


def _check_value(name: str, value: Any, entry: PerShard) -> None:
    """Checks the shape, type and range of the saved value of a `PerShard` entry."""
    numbers = np.array(value, object)
    need(numbers.shape == entry.shape, f"{name} is {value!r:.40}, which has the wrong shape")
    integers = np.issubdtype(entry.dtype, np.integer)
    limits = np.iinfo(entry.dtype) if integers else np.finfo(np.float32)
    low, high = entry.within or (float(limits.min), float(limits.max))
    kinds = (int,) if integers else (bool,) if entry.dtype is bool else (int, float)
    fits = all(type(x) in kinds and low <= x <= high for x in numbers.flat)
    need(fits, f"{name} is {value!r:.40}, out of range")


def check_fields(dtype: np.dtype, held: list[int], leaves: list[dict[str, Any]]) -> None:
    """Checks that a steps file's field names, if it has any, are the leaves `held`, in order."""
    names = [field_name(tuple(leaves[i]["path"])) for i in held]
    need(dtype.names in (None, tuple(names)), "its fields are not the leaves that index.json gives")


def check_key(document: dict[str, Any]) -> None:
    """Checks that a document holds a `ReplayBuffer`'s random key, as two 32-bit numbers."""
    key = field(document, "key", list)
    need(len(key) == 2, "its key is not two numbers")
    for word in key:
        integer("key", word, 0, 2**32 - 1)


def check_replay(document: dict[str, Any], manifest: dict[str, Any]) -> None:
    """Checks `replay.json`. Its `ahead` is the `Draw` that a prefetching iteration has made."""
    check_key(document)
    check_nesting(document.get("structure"), manifest["leaves"])
    if "ahead" in document:
        ahead = field(document, "ahead", list)
        with refusing(ValueError):  # NumPy refuses ragged lists.
            arrays = [np.array(x) for x in ahead]
        need([x.dtype.kind for x in arrays] == list("iiifb"), "`ahead` has the wrong dtypes")
        *index_fields, probability, epoch_end = arrays
        need(epoch_end.ndim and len({x.shape for x in arrays}) == 1, "`ahead` has several shapes")
        limits = zip(index_fields, (-1, 0, 0), (2**31, 2**31, 2**32), strict=True)
        fits = all(low <= x.min() and x.max() < high for x, low, high in limits)
        need(
            fits and ((probability >= 0) & (probability <= 1.001)).all(), "`ahead` is out of range"
        )
