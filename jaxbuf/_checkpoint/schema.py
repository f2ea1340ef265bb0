"""Checks that a checkpoint's JSON files make sense. Each function raises `Nonsense` if not."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbuf._buffer import Buffer
from jaxbuf._checkpoint import structure
from jaxbuf._checkpoint.format import VERSION, need, whole
from jaxbuf._records import field_name
from jaxbuf._spec import is_numeric, path_of

_STEPS_FILE = re.compile(r"steps-[0-9]{5,10}\.npy")
_DOCUMENTS = ("replay.json",)


def check_manifest(manifest: dict[str, Any]) -> Buffer:
    """Also returns a buffer with the rings, the view and the sampler that it describes."""
    whole("format", manifest["format"], 1, VERSION)
    config, leaves = manifest["buffer"], manifest["leaves"]
    buffer = structure.buffer_of(config)
    for part in ("view", "sampler"):
        described = buffer._describe()[part] | {"type": str(config[part]["type"])}
        need(described == config[part], f"its {part} is incomplete")
    need(isinstance(config["storage"], dict), "it has no storage")
    streams = buffer.streams or 1
    need(not streams % whole("shards", config["shards"], 1, streams), "its shards are uneven")
    need(isinstance(leaves, list) and leaves, "it lists no leaves")
    for leaf in leaves:
        _check_leaf(leaf)
    documents = manifest.get("documents", [])
    need(type(documents) is list and set(documents) <= {*_DOCUMENTS}, "it lists unknown documents")
    check_nesting(manifest.get("structure"), leaves)
    return buffer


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


def check_index(index: dict[str, Any], manifest: dict[str, Any], buffer: Buffer) -> None:
    streams = (buffer.streams or 1) // manifest["buffer"]["shards"]
    whole("size", index["size"], 0, streams * buffer._rows)
    names = {"streams", "flags", "segments"} | ({"mass"} if buffer.sampler._prioritized else set())
    need(index["arrays"].keys() == names, f"its arrays are not {', '.join(sorted(names))}")
    need(type(index["steps"]) is list, "it lists no steps")
    for entry in (*index["arrays"].values(), *index["steps"]):
        whole("a file's bytes", entry["bytes"], 10, 2**62)
        whole("a file's checksum", entry["checksum"], 0, 2**64 - 1)
    for entry in index["steps"]:
        _check_steps_file(entry, [leaf["bytes"] for leaf in manifest["leaves"]])
    need(len({x["file"] for x in index["steps"]}) == len(index["steps"]), "it lists a file twice")
    _check_values(index["values"], buffer, streams)


def _check_steps_file(entry: dict[str, Any], sizes: list[int]) -> None:
    name, leaves = entry["file"], entry["leaves"]
    need(_STEPS_FILE.fullmatch(name), f"{name!r:.80} is no name of a steps file")
    need(type(leaves) is list and len(set(leaves)) == len(leaves), f"{name} repeats a leaf")
    width = sum(sizes[whole(f"a leaf of {name}", i, 0, len(sizes) - 1)] for i in leaves)
    rows = whole(f"rows of {name}", entry["rows"], 1, 2**31 - 1)
    whole(f"block_rows of {name}", entry["block_rows"], 0, rows)
    fits = width and 10 < entry["bytes"] - rows * width < 10 + 2**16
    need(fits, f"{rows} rows of {width} bytes do not make {name}")


def _check_values(values: dict[str, Any], buffer: Buffer, streams: int) -> None:
    kind, word = buffer.sampler._describe()["type"], 2**32 - 1
    whole("misplaced_updates", values.get("misplaced_updates", 0), 0, word)
    if buffer.sampler._prioritized:
        whole("ignored", values["ignored"], 0, word)
        most = float(np.finfo(np.float32).max)
        for name, low, high in (("max_priority", 1, most), ("max_mass", 0.99e-25, 1.01e28)):
            fits = type(value := values[name]) in (int, float) and low <= value <= high
            need(fits, f"{name} is {value!r:.40}")
    if kind == "WithoutReplacement":
        whole("epoch_position", values["epoch_position"], 0, streams * buffer._rows)
        first, second = values["epoch_order"]
        whole("epoch_order", first, 0, word), whole("epoch_order", second, 0, word)
    if kind == "Online":
        whole("queue_turn", values["queue_turn"], 0, streams - 1)


def check_fields(dtype: np.dtype, held: list[int], leaves: list[dict[str, Any]]) -> None:
    """If a steps file names its fields, they are the leaves `held`, in that order."""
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
