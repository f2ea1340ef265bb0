"""Checks that a shard's saved arrays are consistent. Each check raises `Nonsense` if not.

The checks state the format's rules again in NumPy. They share no logic with the code that keeps
those rules in a running buffer.
"""

from typing import Any

import numpy as np

from jaxbuf._arrays.entries import PerRow, PerStream
from jaxbuf._arrays.sum_tree import Masses
from jaxbuf._checkpoint.format import SEGMENT, START, need, tiles
from jaxbuf._runtime.core import Core
from jaxbuf._samplers.prioritized import HEAVIEST, LIGHTEST
from jaxbuf._timeline.ring import EPISODE_NUMBERS, FIRST, LAST, LONG_EPISODE, TERMINATED, TRUNCATED
from jaxbuf._views.episodes import Episodes
from jaxbuf._views.slices import Slices
from jaxbuf._views.windows import Windows

_ENDED = TERMINATED | TRUNCATED


def _within(name: str, values: np.ndarray, low: Any, high: Any) -> None:
    """Checks that all `values` are from `low` to `high`, which may be arrays too."""
    wrong = np.flatnonzero((values < low) | (values > high))
    if len(wrong):
        need(False, f"{name} is {values[wrong[0]]} in record {wrong[0]}, which is out of range")


def check_streams(table: np.ndarray, core: Core, streams: int, size: int) -> None:
    """Checks `streams.npy`. `size` is the shard's, from its listing."""
    rows = core.rows
    span = core.item.span
    stride = core.item.stride
    fields = {
        "written": PerStream(np.int64, (0, rows * 2**32 - 1)),
        "size": PerStream(within=(0, rows)),
        "open_rows": PerStream(within=(0, 2 * LONG_EPISODE)),
        "episode": PerStream(within=(0, EPISODE_NUMBERS - 1)),
    }
    if not core.item.episodes:
        fields["since_start"] = PerStream(within=(min(stride - span, 0), stride - 1))
    fields |= {name: x for name, x in core.entries(streams).items() if isinstance(x, PerStream)}
    found = {name: table.dtype[name] for name in table.dtype.names or ()}
    expected = {name: np.dtype(x.dtype) for name, x in fields.items()}
    need(table.shape == (streams,) and found == expected, "its records are not this buffer's")
    for name, field in fields.items():
        _within(name, table[name], *(field.within or (-np.inf, np.inf)))
    need(table["size"].sum() == size, f"its sizes do not add up to the {size} of index.json")
    if not core.item.episodes:  # `since_start` is negative only before the first start.
        lowest = np.minimum(table["size"] + (stride - span), 0)
        _within("since_start", table["since_start"], lowest, stride)


def check_flags(flags: np.ndarray, table: np.ndarray, core: Core) -> np.ndarray:
    """Checks `flags.npy`, and returns how many starts each stream has."""
    size, open_rows = (table[name].astype(np.int64) for name in ("size", "open_rows"))
    shape = (len(size), size.max())
    need(flags.dtype == np.uint8 and flags.shape == shape, "it does not fit streams.npy")
    view = core.config.view
    item = core.item
    starts = np.zeros(len(size), np.int64)
    begun = np.full(len(size), -1)  # The latest row that begins an episode.
    # Whether a row is a start depends on some later rows, so each tile is read with those.
    ahead = 1 if isinstance(view, Episodes) or not item.episodes else item.span
    for streams, rows in tiles(*flags.shape):
        window = flags[streams, rows.start : rows.stop + ahead]
        row = np.arange(rows.start, rows.start + window.shape[1], dtype=np.int32)
        remaining = size[streams, None] - row
        _check_episodes(window, remaining)
        ends = np.where(window & LAST, row, np.iinfo(np.int32).max)[:, ::-1]
        to_last = np.minimum.accumulate(ends, axis=1)[:, ::-1] - row
        width = rows.stop - rows.start
        own = window[:, :width]
        row = row[:width]
        remaining = remaining[:, :width]
        begin = np.maximum.accumulate(np.where(own & FIRST, row, begun[streams, None]), axis=1)
        left = np.minimum(to_last[:, :width], remaining - 1) + 1
        possible, certain = _starts(core, table[streams, None], own, row, begin, left)
        found = own & START != 0
        right = (found <= possible).all() and (found >= possible & certain).all()
        need(right, "its starts are not those of the view, for the streams in streams.npy")
        begun[streams] = begin[:, -1]
        starts[streams] += found.sum(1)
    # `open_rows` is the length of the running episode, whose first row may have been overwritten.
    newest = flags[np.arange(len(size)), size - 1] if flags.size else size
    running = (size > 0) & (newest & LAST == 0)
    counted = np.where(begun < 0, open_rows > size, open_rows == size - begun)
    counted |= (size > LONG_EPISODE) & (open_rows >= LONG_EPISODE // 2)
    right = np.where(running, counted, open_rows == 0).all()
    need(right, "its last episodes do not have the open_rows of streams.npy")
    return starts


def _check_episodes(flags: np.ndarray, remaining: np.ndarray) -> None:
    """Checks that the flags form episodes. `remaining` counts a stream's rows from each row on.

    The row after an episode's last must be a first row. A step that ends its episode without being
    its last row must be followed by a closing row.
    """
    need(not flags[remaining <= 0].any(), "it has flags beyond a size in streams.npy")
    need((flags < 2 * START).all() and (flags & _ENDED != _ENDED).all(), "it has unknown flags")
    last = flags & LAST != 0
    ended = flags & _ENDED != 0
    closing = last & ~ended
    followed = remaining[:, :-1] > 1
    first = flags & FIRST != 0
    needs_closing = ended & ~last
    chained = (last[:, :-1] == first[:, 1:]) & (needs_closing[:, :-1] == closing[:, 1:])
    dangling = needs_closing[remaining == 1].any() or (closing & first).any()
    need(chained[followed].all() and not dangling, "its episodes do not follow each other")


def _starts(
    core: Core,
    stream: np.ndarray,
    flags: np.ndarray,
    row: np.ndarray,
    begin: np.ndarray,
    left: np.ndarray,
) -> tuple[np.ndarray, Any]:
    """Returns two masks: the rows that can be starts, and the rows for which that is certain.

    `begin` is the first row of each row's episode, or -1 if that is gone. `left` counts the
    episode's rows from each row on, at least up to the view's span.
    """
    view = core.config.view
    item = core.item
    size = stream["size"].astype(np.int64)
    stored = (row < size) & ((begin >= 0) | (row >= item.lookback))
    if not item.episodes:
        back = size - item.span - stream["since_start"] - row
        return stored & (back >= 0) & (back % item.stride == 0), True
    finished = row < size - stream["open_rows"]
    if isinstance(view, Episodes):
        return stored & finished & (flags & FIRST != 0), size <= LONG_EPISODE
    step = flags & (_ENDED | LAST) != LAST
    if isinstance(view, Windows):
        return stored & step & (finished | (left >= item.span)), True
    if isinstance(view, Slices):
        long_enough = (left >= view.length) | (finished & bool(view.pad))
        known = (begin >= 0) | ~finished
        position = row - np.where(begin >= 0, begin, size - stream["open_rows"])
        on_grid = ~known | (position % view.stride == 0)
        return stored & long_enough & on_grid & step, known | (view.stride == 1)
    has_next = flags & (TERMINATED | LAST) != LAST
    return stored & has_next & (finished | (left >= item.span)), True


def check_sampler(table: np.ndarray, starts: np.ndarray, core: Core) -> None:
    """Checks the sampler's part of `streams.npy`, given how many `starts` each stream has."""
    limits = core.config.sampler._saved_limits(table, starts, core.item.spacing)
    for name, (low, high) in limits.items():
        _within(name, table[name], low, high)


def check_per_row(values: np.ndarray, flags: np.ndarray, entry: PerRow) -> None:
    """Checks the file of a sampler's `PerRow` entry, such as `mass.npy`."""
    need(values.dtype == entry.dtype and values.shape == flags.shape, "it does not fit flags.npy")
    if not isinstance(entry, Masses):
        return
    for tile in tiles(*flags.shape):
        start = flags[tile] & START != 0
        # A mass is negative while it waits for its row to become a start.
        mass = np.where(start, values[tile], -values[tile])
        in_range = (mass >= np.float32(LIGHTEST)) & (mass <= np.float32(HEAVIEST))
        right = in_range | (~start & (mass == 0))
        need(right.all(), "it does not have a mass at exactly the starts in flags.npy")


def check_segments(
    table: np.ndarray, size: np.ndarray, files: list[dict[str, Any]], leaves: list[dict[str, Any]]
) -> None:
    """Checks that each leaf of each stored row is saved exactly once, in a place of its own."""
    need(table.dtype == SEGMENT and table.ndim == 1, "its records are not segments")
    file, stream, first, count, row = (table[name].astype(np.int64) for name in SEGMENT.names or ())
    _within("file", file, 0, len(files) - 1)
    _within("stream", stream, 0, len(size) - 1)
    _within("count", count, 1, size[stream])
    _within("first", first, 0, size[stream] - count)
    _within("row", row, 0, np.array([x["rows"] for x in files], np.int64)[file] - count)
    block = np.array([x["block_rows"] for x in files], np.int64)[file]
    in_block = (count <= block) & ((row + count) % np.maximum(block, 1) == 0)
    need((in_block | (block == 0)).all(), "a segment of a chunk is not the end of a block")
    need(_apart(file << 32 | row, count), "two segments share records of a file")
    holders: dict[int, list[int]] = {i: [] for i, leaf in enumerate(leaves) if leaf["bytes"]}
    for number, description in enumerate(files):
        for i in description["leaves"]:
            holders.get(i, []).append(number)
    for numbers in set(map(tuple, holders.values())):
        own = np.isin(file, numbers)
        once = count[own].sum() == size.sum() and _apart((stream << 32 | first)[own], count[own])
        need(once, "with the files of index.json, it does not cover each stored row exactly once")


def _apart(begin: np.ndarray, count: np.ndarray) -> bool:
    """Returns whether the ranges from `begin` to `begin + count` are free of overlaps."""
    order = np.argsort(begin)
    return bool((np.diff(begin[order]) >= count[order][:-1]).all())
