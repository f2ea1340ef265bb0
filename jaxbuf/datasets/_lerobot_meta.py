"""The folder `meta` of a LeRobot dataset: its features, and where each episode is stored.

In version 2 each episode has its own Parquet file and its own videos. In version 3 many episodes
share each file.
"""

import functools
import itertools
import json
import math
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxbuf.datasets._damage import damaged
from jaxbuf.datasets._lerobot_files import (
    check_file,
    open_parquet,
    reading_metadata,
    reading_parquet,
)

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_CLIP_FIELDS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")


class Info(NamedTuple):
    """What `meta/info.json` says."""

    root: pathlib.Path
    version: str
    fps: float
    dtypes: dict[str, str]
    """Each feature's dtype, which is NumPy's name for it, `"video"`, `"image"` or one for text."""
    total_episodes: int
    contents: dict[str, Any]
    """The whole file, for the keys that only some datasets have."""


class Clip(NamedTuple):
    """The part of a video that shows one episode, in seconds."""

    file: pathlib.Path
    start: float
    stop: float


class Episode(NamedTuple):
    """Where one episode is stored."""

    number: int
    """Its `episode_index`."""
    steps: int
    file: pathlib.Path
    """The Parquet file with its rows."""
    clips: dict[str, Clip]
    """Its part of a video, for each video feature that is loaded."""


def read_info(root: pathlib.Path) -> Info:
    """Reads `meta/info.json`, and refuses a version that is not known."""
    file = root / "meta" / "info.json"
    if not root.is_dir():
        raise FileNotFoundError(
            f"There is no LeRobot dataset at {root}: no such folder. Download the dataset first, "
            "and pass its folder."
        )
    if not file.exists():
        old = root / "meta_data" / "info.json"
        if old.exists():
            raise _unknown_version(old, "1")
        raise FileNotFoundError(
            f"{file} is missing. Pass the folder of a LeRobot dataset, which holds meta and data."
        )
    check_file(file)
    with reading_metadata(file):
        contents = json.loads(file.read_bytes())
        version = contents["codebase_version"]
    if version not in _VERSIONS:
        raise _unknown_version(file, version)
    with reading_metadata(file):
        fps = float(contents["fps"])
        if not 0 < fps < math.inf:
            raise ValueError(f"its fps is {fps}")
        dtypes = {key: feature["dtype"] for key, feature in contents["features"].items()}
        return Info(root, version, fps, dtypes, int(contents["total_episodes"]), contents)


def _unknown_version(file: pathlib.Path, version: object) -> ValueError:
    return ValueError(
        f"{file} is of LeRobot's dataset version {version!r}, but jaxbuf reads only "
        f"{', '.join(_VERSIONS)}. Convert an older dataset with LeRobot, or upgrade jaxbuf for a "
        "newer one."
    )


def read_episodes(info: Info, videos: Sequence[str]) -> list[Episode]:
    """Returns all episodes in the order of their indices, with their clips of `videos`."""
    if info.version == "v3.0":
        listing = info.root / "meta" / "episodes"
        found = _episodes_of_version_3(info, listing, videos)
    else:
        listing = info.root / "meta" / "episodes.jsonl"
        found = _episodes_of_version_2(info, listing, videos)
    episodes = sorted(found, key=lambda episode: episode.number)
    for earlier, later in itertools.pairwise(episodes):
        if earlier.number == later.number:
            raise damaged(listing, f"it lists episode {later.number} twice")
    if len(episodes) < info.total_episodes:
        cause = f"it lists {len(episodes)} episodes, but info.json counts {info.total_episodes}"
        raise damaged(listing, cause)
    return episodes


def _episodes_of_version_2(
    info: Info, listing: pathlib.Path, videos: Sequence[str]
) -> Iterator[Episode]:
    """Yields the episodes of a file that has a line of JSON for each."""
    check_file(listing)
    with reading_metadata(listing), listing.open("rb") as lines:
        rows = (json.loads(line) for line in lines if line.strip())
        lengths = [_index_and_length(row) for row in rows]
    for index, steps in lengths:
        with reading_metadata(info.root / "meta" / "info.json"):
            chunk = index // info.contents["chunks_size"]
        locate = functools.partial(_locate, info, episode_chunk=chunk, episode_index=index)
        clips = {key: Clip(locate("video_path", video_key=key), 0.0, math.inf) for key in videos}
        yield Episode(index, steps, locate("data_path"), clips)


def _episodes_of_version_3(
    info: Info, listing: pathlib.Path, videos: Sequence[str]
) -> Iterator[Episode]:
    """Yields the episodes of a folder of Parquet files, without reading their statistics."""
    files = sorted(x for x in listing.glob("*/*.parquet") if not x.name.startswith("."))
    if not files:
        raise FileNotFoundError(
            f"The LeRobot dataset lacks the Parquet files in {listing}. Download them too. If you "
            "recorded the dataset, call its finalize() method."
        )
    columns = ["episode_index", "length", "data/chunk_index", "data/file_index"]
    columns += [f"videos/{key}/{field}" for key in videos for field in _CLIP_FIELDS]
    locate = functools.cache(functools.partial(_locate, info))  # Many episodes share each path.
    for file in files:
        check_file(file)
        with open_parquet(file, columns) as parquet, reading_parquet(file):
            rows = parquet.read(columns).to_pylist()
        for row in rows:
            with reading_metadata(file):
                index, steps = _index_and_length(row)
                data = _file_numbers(row, "data")
                numbers = {key: _file_numbers(row, f"videos/{key}") for key in videos}
                spans = {key: _span(row, f"videos/{key}") for key in videos}
            clips = {
                key: Clip(locate("video_path", video_key=key, **numbers[key]), *spans[key])
                for key in videos
            }
            yield Episode(index, steps, locate("data_path", **data), clips)


def _index_and_length(row: dict[str, Any]) -> tuple[int, int]:
    index = int(row["episode_index"])
    length = int(row["length"])
    if length < 0:
        raise ValueError(f"episode {index} has the length {length}")
    return index, length


def _file_numbers(row: dict[str, Any], prefix: str) -> dict[str, int]:
    return {field: int(row[f"{prefix}/{field}"]) for field in ("chunk_index", "file_index")}


def _span(row: dict[str, Any], prefix: str) -> tuple[float, float]:
    start = float(row[f"{prefix}/from_timestamp"])
    stop = float(row[f"{prefix}/to_timestamp"])
    if not math.isfinite(stop - start):
        raise ValueError(f"an episode lasts from {start} to {stop} seconds in {prefix}")
    return start, stop


def _locate(info: Info, template: str, **fields: object) -> pathlib.Path:
    """Returns the file that one of the path templates in `info.json` names."""
    with reading_metadata(info.root / "meta" / "info.json"):
        return info.root / info.contents[template].format(**fields)


def check_files(info: Info, episodes: Sequence[Episode]) -> None:
    """Refuses, before anything is decoded, episodes that lack a file or whose clips are short."""
    check_once = functools.cache(check_file)
    for episode in episodes:
        check_once(episode.file)
        for clip in episode.clips.values():
            check_once(clip.file)
            frames = (clip.stop - clip.start) * info.fps
            if frames < episode.steps - 0.5:
                raise damaged(
                    clip.file,
                    f"it has too few frames for episode {episode.number}, which has "
                    f"{episode.steps} steps and {round(frames)} frames",
                )
