"""LeRobot's datasets, read from a local folder without LeRobot or PyTorch."""

import contextlib
import functools
import importlib
import numbers
import os
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxbuf._buffer import Buffer
from jaxbuf._state import State
from jaxbuf.datasets import _lerobot_meta, _lerobot_tables
from jaxbuf.datasets._damage import damaged
from jaxbuf.datasets._episodes import SavedEpisode
from jaxbuf.datasets._lerobot_images import Size, decode_image, resized
from jaxbuf.datasets._lerobot_meta import Episode, Info
from jaxbuf.datasets._lerobot_videos import Camera
from jaxbuf.datasets._loader import Loader, StepsTransform
from jaxbuf.datasets._selection import Selection
from jaxbuf.datasets._table import key_names

_TEXT = ("string", "large_string", "language")


def load_lerobot(
    buffer: Buffer,
    path: str | os.PathLike[str],
    state: State | None = None,
    *,
    keys: Iterable[str] | None = None,
    resize: tuple[int, int] | None = None,
    episodes: Iterable[int] | None = None,
    transform: StepsTransform | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> State:
    """Adds a local LeRobot dataset of version 2.0, 2.1 or 3.0 to a buffer.

    Each step becomes a flat dict under the features' own names, such as `"action"` and
    `"observation.images.top"`. Videos and embedded images are decoded to `uint8[H, W, 3]`, and a
    feature of shape `[1]` becomes a scalar. Every episode ends as truncated, without a closing row.

    It needs the extra `lerobot`, which installs pyarrow, av and pillow. It needs neither LeRobot
    nor PyTorch.

    Args:
        buffer: The buffer to load into.
        path: The dataset's folder, which holds `meta/info.json`.
        state: As for `load_minari`. None makes a new state from the data.
        keys: The features to load. The others are not decoded, and their videos need not exist.
            None loads all features but those that hold text.
        resize: The `(height, width)` to scale every image to. None keeps each camera's size.
        episodes: The numbers of the episodes to load, counted from 0 in the data's order. None
            loads all of them.
        transform: A function that changes the steps before they are stored, as for `load_minari`.
        overwrite: Whether new steps may overwrite the oldest ones once a stream is full.
        progress: Whether to show a progress bar, as for `load_minari`.

    Returns:
        The state with the loaded steps in it.

    Raises:
        FileNotFoundError: If the folder, or a file that is needed, is missing.
        ImportError: If a package of the extra `lerobot` is needed and is not installed.
        ValueError: If the version is unknown, a file is damaged or is a Git LFS pointer, a video
            lacks a step's frame, or the data does not fit and `overwrite` is false.
    """
    loader = Loader(buffer, state, transform, overwrite, progress)
    selection = Selection(episodes)
    size = _checked_size(resize)
    info = _lerobot_meta.read_info(pathlib.Path(path).expanduser().absolute())
    dtypes = _chosen_features(info, keys)
    _require_packages(dtypes, size)

    videos = [key for key, dtype in dtypes.items() if dtype == "video"]
    listed = _lerobot_meta.read_episodes(info, videos)
    chosen = [episode for _, episode in selection.pick(listed, info.root) if episode.steps]
    _lerobot_meta.check_files(info, chosen)

    with contextlib.closing(_Steps(info, dtypes, size, loader.streams)) as steps:
        rehearsal = (SavedEpisode(x.steps, False, False, _read_nothing) for x in chosen)
        return loader.load_rehearsed(rehearsal, steps.episodes(chosen))


def _read_nothing(begin: int, end: int) -> None:
    """Stands in for the reader of an episode that is only counted."""


def _checked_size(resize: Any) -> Size | None:
    """Returns `resize` as a height and a width, after checking it."""
    if resize is None:
        return None
    sides = tuple(resize) if isinstance(resize, Iterable) else ()
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) for side in sides):
        raise TypeError(f"`resize` must be two integers, (height, width); got {resize!r:.80}.")
    if min(sides) < 1:
        raise ValueError(f"`resize` must be a positive height and width; got {resize!r:.80}.")
    return int(sides[0]), int(sides[1])


def _chosen_features(info: Info, keys: Iterable[str] | None) -> dict[str, str]:
    """Returns the dtype of each feature to load, after checking `keys`."""
    storable = {key: dtype for key, dtype in info.dtypes.items() if dtype not in _TEXT}
    if keys is None:
        return storable
    names = key_names("keys", keys)
    if not names:
        raise ValueError("`keys` is empty. Name at least one feature, or pass None for all.")
    for name in names:
        if name in storable:
            continue
        if name in info.dtypes or name == "task":
            raise ValueError(
                f"`keys` has {name!r}, which is text, and a buffer stores only arrays. Leave it "
                "out. To find a step's task, load 'task_index'."
            )
        raise ValueError(
            f"`keys` has {name!r}, but {info.root} has no such feature. Its features are: "
            f"{', '.join(storable)}."
        )
    return {name: storable[name] for name in names}


def _require_packages(dtypes: dict[str, str], size: Size | None) -> None:
    """Imports the packages that these features need, so that a missing one is named at once."""
    has_videos = "video" in dtypes.values()
    needs_pillow = "image" in dtypes.values() or (has_videos and size is not None)
    packages = [
        ("pyarrow", "pyarrow", True),
        ("av", "av", has_videos),
        ("PIL", "pillow", needs_pillow),
    ]
    for module, package, needed in packages:
        if not needed:
            continue
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ImportError(
                f"load_lerobot needs {package}, which cannot be imported. Install jaxbuf with its "
                "extra `lerobot`, or run `pip install pyarrow av pillow`.",
                name=module,
            ) from error


class _Steps:
    """Joins the rows of the Parquet files and the frames of the videos into steps."""

    def __init__(self, info: Info, dtypes: dict[str, str], size: Size | None, streams: int) -> None:
        self._dtypes = dtypes
        self._size = size
        self._cameras = {
            key: Camera(key, info.fps, streams) for key, dtype in dtypes.items() if dtype == "video"
        }
        columns = [key for key in dtypes if key not in self._cameras]
        if self._cameras:
            columns.append("timestamp")
        self._tables = _lerobot_tables.EpisodeTables(columns)
        self._shapes: dict[str, tuple[int, ...]] = {}
        """The shape that each feature has in the first step, which every step must share."""

    def close(self) -> None:
        self._tables.close()
        for camera in self._cameras.values():
            camera.close()

    def episodes(self, chosen: Iterable[Episode]) -> Iterator[SavedEpisode]:
        """Yields the episodes. Each holds its Parquet rows, and decodes images only when read."""
        for episode in chosen:
            table = self._tables.read(episode.file, episode.number, episode.steps)
            columns = {
                key: _lerobot_tables.as_array(episode.file, key, table[key])
                for key in table.column_names
                if self._dtypes.get(key) != "image"
            }
            read = functools.partial(self._read, episode, table, columns)
            yield SavedEpisode(episode.steps, False, False, read)

    def _read(
        self, episode: Episode, table: Any, columns: dict[str, np.ndarray], begin: int, end: int
    ) -> dict[str, np.ndarray]:
        """Returns the steps `begin:end` of an episode."""
        steps = {}
        for key, dtype in self._dtypes.items():
            if dtype == "video":
                times = columns["timestamp"][begin:end].tolist()
                frames = self._cameras[key].frames(episode, begin, times)
                steps[key] = self._stack(episode.clips[key].file, key, frames)
            elif dtype == "image":
                cells = table[key][begin:end].to_pylist()
                images = (decode_image(episode, key, t, x) for t, x in enumerate(cells, begin))
                steps[key] = self._stack(episode.file, key, images)
            else:
                self._check_shape(episode.file, key, columns[key].shape[1:])
                steps[key] = columns[key][begin:end].copy()  # A transform may work in place.
        return steps

    def _stack(self, file: pathlib.Path, key: str, images: Iterable[np.ndarray]) -> np.ndarray:
        """Returns the images as one array. Each is resized before the next one is decoded."""
        rows = []
        for image in images:
            rows.append(image if self._size is None else resized(image, self._size))
            self._check_shape(file, key, rows[-1].shape)
        return np.stack(rows)

    def _check_shape(self, file: pathlib.Path, key: str, shape: tuple[int, ...]) -> None:
        """Refuses a feature whose shape differs from that in the first step."""
        first = self._shapes.setdefault(key, shape)
        if shape == first:
            return
        cause = f"{key!r} has the shape {shape}, but it has {first} in the first step"
        if self._dtypes[key] in ("video", "image"):
            raise ValueError(f"In {file}, {cause}. Pass resize=(height, width).")
        raise damaged(file, cause)
