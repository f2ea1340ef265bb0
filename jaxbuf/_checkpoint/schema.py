"""Checks that a checkpoint's JSON files make sense. Each function raises `Nonsense` if not."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbuf._arrays.entries import PerRow, PerShard
from jaxbuf._checkpoint import structure
from jaxbuf._checkpoint.format import VERSION, need, whole
from jaxbuf._files.bundles import MOST_BYTES
from jaxbuf._runtime.core import Core
from jaxbuf._runtime.engine import MISPLACED
from jaxbuf._step.row_format import field_name
from jaxbuf._step.spec import is_numeric, path_of

_STEPS_FILE = re.compile(r"steps-[0-9]{5,10}\.npy")
_DOCUMENTS = ("replay.json",)


def check_manifest(manifest: dict[str, Any]) -> Core:
    """Checks the manifest, and returns the core of a buffer with its rings, view and sampler."""
    whole("format", manifest["format"], 1, VERSION)
    config, leaves = manifest["buffer"], manifest["leaves"]
    need(isinstance(leaves, list) and leaves, "it lists no leaves")
    for leaf in leaves:
        _check_leaf(leaf)
    core = Core(structure.buffer_of(manifest))
    for part in ("view", "sampler"):
        described = core.describe()[part] | {"type": str(config[part]["type"])}
        need(described == config[part], f"its {part} is incomplete")
    need(isinstance(config["storage"], dict), "it has no storage")
    streams = core.streams
    need(not streams % whole("shards", config["shards"], 1, streams), "its shards are uneven")
    lanes = manifest.get("lanes", [])
    need(type(lanes) is list and len(lanes) <= 32, "its lanes are no shape")
    count = math.prod(whole("a lane axis", x, 1, 2**24) for x in lanes)
    whole("the number of lanes", count, 1, 2**24)
    spread = whole("lane_devices", manifest.get("lane_devices", 1), 1, 2**24)
    need(not (lanes[0] if lanes else 1) % spread, "its lanes are uneven")
    documents = manifest.get("documents", [])
    need(type(documents) is list and set(documents) <= {*_DOCUMENTS}, "it lists unknown documents")
    check_nesting(manifest.get("structure"), leaves)
    return core


def _check_leaf(leaf: dict[str, Any]) -> None:
    path, shape, name = leaf["path"], leaf["shape"], leaf["dtype"]
    need(type(path) is list and all(type(key) is str for key in path), f"{path!r:.80} is no path")
    need(type(shape) is list and len(shape) <= 64, f"{shape!r:.80} is no shape")
    count = math.prod(whole("a leaf's axis", size, 0, 2**40) for size in shape)
    nbytes = whole("a leaf's bytes", leaf["bytes"], 0, 2**40)
    if name.startswith("key<"):  # A user may have defined its kind.
        fits = nbytes % (4 * count) == 0 < nbytes if count else not nbytes
    else:
        need(is_numeric(dtype := jnp.dtype(name)) and str(dtype) == name, f"{name} is no dtype")
        fits = nbytes == count * dtype.itemsize
    need(fits, f"a leaf of {name}{shape} does not take {nbytes} bytes")


def check_nesting(described: Any, leaves: list[dict[str, Any]]) -> None:
    if described is not None:
        found = jax.tree.leaves_with_path(structure.nesting(described))
        paths = [(list(path_of(keys)), whole("a leaf", i, 0, len(leaves))) for keys, i in found]
        expected = [(leaf["path"], i) for i, leaf in enumerate(leaves)]
        need(paths == expected, "its structure does not match the leaves")


def check_index(index: dict[str, Any], manifest: dict[str, Any], core: Core) -> None:
    entries = core.entries(streams := core.streams // manifest["buffer"]["shards"])
    whole("size", index["size"], 0, streams * core.rows)
    names = {"streams", "flags", "segments"}
    names |= {name for name, entry in entries.items() if isinstance(entry, PerRow)}
    need(index["arrays"].keys() == names, f"its arrays are not {', '.join(sorted(names))}")
    need(type(index["steps"]) is list, "it lists no steps")
    for entry in (*index["arrays"].values(), *index["steps"]):
        whole("a file's bytes", entry["bytes"], 10, 2**62)
        whole("a file's checksum", entry["checksum"], 0, 2**64 - 1)
    for entry in index["steps"]:
        _check_steps_file(entry, [leaf["bytes"] for leaf in manifest["leaves"]])
    need(len({x["file"] for x in index["steps"]}) == len(index["steps"]), "it lists a file twice")
    whole(MISPLACED, index["values"].get(MISPLACED, 0), 0, 2**32 - 1)
    for name, declared in entries.items():
        if isinstance(declared, PerShard):
            _check_value(name, index["values"][name], declared)


def _check_steps_file(entry: dict[str, Any], sizes: list[int]) -> None:
    name, leaves = entry["file"], entry["leaves"]
    need(_STEPS_FILE.fullmatch(name), f"{name!r:.80} is no name of a steps file")
    need(type(leaves) is list and len(set(leaves)) == len(leaves), f"{name} repeats a leaf")
    width = sum(sizes[whole(f"a leaf of {name}", i, 0, len(sizes) - 1)] for i in leaves)
    rows = whole(f"rows of {name}", entry["rows"], 1, 2**31 - 1)
    whole(f"block_rows of {name}", entry["block_rows"], 0, rows)
    fits = width and 10 < entry["bytes"] - rows * width < 10 + 2**16
    if "bundle_rows" in entry:  # These limits bound what decoding it can take.
        most = max(2**20 // (width or 1), 1)
        each = whole(f"bundle_rows of {name}", entry["bundle_rows"], 1, most)
        fits = 0 < rows * width < MOST_BYTES and entry["bytes"] > 4 * (rows // each)
    need(fits, f"{rows} rows of {width} bytes do not make {name}")


def _check_value(name: str, value: Any, entry: PerShard) -> None:
    numbers, integers = np.array(value, object), np.issubdtype(entry.dtype, np.integer)
    limits = np.iinfo(entry.dtype) if integers else np.finfo(np.float32)
    low, high = entry.within or (float(limits.min), float(limits.max))
    kinds = (int,) if integers else (bool,) if entry.dtype is bool else (int, float)
    fits = all(type(x) in kinds and low <= x <= high for x in numbers.flat)
    need(fits and numbers.shape == entry.shape, f"{name} is {value!r:.40}, out of range")


def check_fields(dtype: np.dtype, held: list[int], leaves: list[dict[str, Any]]) -> None:
    """Checks that a steps file's field names, if it has any, are the leaves `held`, in order."""
    names = [field_name(tuple(leaves[i]["path"])) for i in held]
    need(dtype.names in (None, tuple(names)), "its fields are not the leaves that index.json gives")


def check_replay(document: dict[str, Any], manifest: dict[str, Any]) -> None:
    first, second = document["key"]
    whole("key", first, 0, 2**32 - 1), whole("key", second, 0, 2**32 - 1)
    check_nesting(document.get("structure"), manifest["leaves"])
    if "ahead" in document:
        *index, probability, epoch_end = arrays = [np.array(x) for x in document["ahead"]]
        need([x.dtype.kind for x in arrays] == list("iiifb"), "ahead is no draw")
        need(epoch_end.ndim and len({x.shape for x in arrays}) == 1, "ahead has several shapes")
        limits = zip(index, (-1, 0, 0), (2**31, 2**31, 2**32), strict=True)
        fits = all(low <= x.min() and x.max() < high for x, low, high in limits)
        need(fits and ((probability >= 0) & (probability <= 1.001)).all(), "ahead is out of range")
