"""The Parquet files of a LeRobot dataset, read from front to back an episode at a time."""

import bisect
import itertools
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxbuf.datasets._damage import damaged
from jaxbuf.datasets._lerobot_files import open_parquet, reading_parquet

_BATCH_BYTES = 1 << 22
_BATCH_ROWS = 1 << 12


class EpisodeTables:
    """Reads some columns of one episode after another, and keeps one file open."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = list(dict.fromkeys([*columns, "episode_index", "frame_index"]))
        self._current: _DataFile | None = None

    def close(self) -> None:
        if self._current is not None:
            self._current.parquet.close()
            self._current = None

    def read(self, file: pathlib.Path, episode: int, steps: int) -> Any:
        """Returns an episode's rows as an Arrow table, after checking their number and order."""
        if self._current is None or self._current.file != file:
            self.close()
            self._current = _DataFile(file, self._columns)
        with reading_parquet(file):
            first, count = self._current.find(episode)
            if count != steps:
                cause = f"it has {count} rows of episode {episode}, whose length is listed as"
                raise damaged(file, f"{cause} {steps}")
            table = self._current.rows(first, first + count)
        owners = as_array(file, "episode_index", table["episode_index"])
        frames = as_array(file, "frame_index", table["frame_index"])
        if (owners != episode).any() or (np.diff(frames) != 1).any():
            raise damaged(file, f"the rows of episode {episode} do not follow each other in order")
        return table


class _DataFile:
    """An open Parquet file. Rows that are asked for in ascending order are each read once."""

    def __init__(self, file: pathlib.Path, columns: list[str]) -> None:
        self.file = file
        self.parquet = open_parquet(file, columns)
        self._columns = columns
        self._episodes: dict[int, tuple[int, int]] | None = None
        metadata = self.parquet.metadata
        self._groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        self._bounds = [0, *itertools.accumulate(group.num_rows for group in self._groups)]
        """The first row of each row group, which is the unit that a read can skip."""
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = None
        self._begin = 0
        self._end = 0
        """`_batch` holds the rows `_begin:_end`, and `_batches` yields the rest of its group."""

    def find(self, episode: int) -> tuple[int, int]:
        """Returns an episode's first row, and its number of rows."""
        if self._episodes is None:
            column = self.parquet.read(["episode_index"], use_threads=False)["episode_index"]
            owners = as_array(self.file, "episode_index", column)
            found = np.unique(owners, return_index=True, return_counts=True)
            self._episodes = {
                int(number): (int(first), int(count))
                for number, first, count in zip(*found, strict=True)
            }
        return self._episodes.get(episode, (0, 0))

    def rows(self, begin: int, end: int) -> Any:
        """Returns the rows `begin:end` as an Arrow table."""
        import pyarrow

        parts = []
        while begin < end:
            self._hold(begin)
            parts.append(self._batch.slice(begin - self._begin, end - begin))
            begin += len(parts[-1])
        table = pyarrow.Table.from_batches(parts)
        return table.select(self._columns)  # Asking Arrow for "a" can also give it "a.b".

    def _hold(self, row: int) -> None:
        """Makes `_batch` the batch that has `row`."""
        group = bisect.bisect_right(self._bounds, row) - 1
        if row < self._begin or self._end <= self._bounds[group]:
            self._start_group(group)
        while self._end <= row:
            self._batch = next(self._batches, None)
            if self._batch is None:
                raise damaged(self.file, f"its data ends before row {row}")
            self._begin = self._end
            self._end += len(self._batch)

    def _start_group(self, group: int) -> None:
        """Goes to the first row of a row group."""
        if group == len(self._groups):
            raise damaged(self.file, "it has more rows than its row groups count")
        sizes = self._groups[group]
        fitting = _BATCH_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1)
        batch_rows = max(1, min(fitting, _BATCH_ROWS))
        self._batches = self.parquet.iter_batches(
            batch_rows, [group], self._columns, use_threads=False
        )
        self._begin = self._bounds[group]
        self._end = self._bounds[group]


def as_array(file: pathlib.Path, key: str, column: Any) -> np.ndarray:
    """Returns a column of numbers, or of nested lists of them, as an array `[rows, ...]`.

    Rows of shape `[1]` become scalars, because some files hold those as lists and some do not.
    """
    import pyarrow

    values = column.combine_chunks()
    shape = []
    while True:
        if isinstance(values, pyarrow.ExtensionArray):  # Hugging Face's Array2D and the like.
            values = values.storage
        if values.null_count:
            raise damaged(file, f"{key!r} has missing values")
        if not hasattr(values, "value_lengths"):
            break
        lengths = values.value_lengths().unique().to_pylist() or [0]
        if len(lengths) > 1:
            raise ValueError(
                f"In {file}, {key!r} has lists of {lengths[0]} and of {lengths[1]} values, but a "
                "buffer stores one shape for each feature. Leave it out of `keys`."
            )
        shape.append(lengths[0])
        values = values.flatten()
    array = values.to_numpy(zero_copy_only=False)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"In {file}, {key!r} holds {values.type}, but a buffer stores only numbers. Leave it "
            "out of `keys`."
        )
    return array if shape == [1] else array.reshape(len(column), *shape)
