"""Writes small datasets in the layouts of LeRobot's versions 2 and 3.

Every feature is made from the step's `index`, and each picture shows it as eight black or white
bars. So a test can tell which frame it got, even after lossy encoding and resizing.
"""

import io
import itertools
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FPS = 30
LENGTHS = (5, 1, 11, 4, 7)
TASKS = ("Push the block.", "Open the drawer.")
VIDEO, IMAGE = "observation.images.top", "observation.images.wrist"
FEATURES = {
    VIDEO: {"dtype": "video", "shape": [32, 64, 3]},
    IMAGE: {"dtype": "image", "shape": [32, 64, 3]},
    "action": {"dtype": "float32", "shape": [2]},
    "action.grid": {"dtype": "int64", "shape": [2, 3]},
    "next.reward": {"dtype": "float32", "shape": [1]},
    "note": {"dtype": "string", "shape": [1]},
    "timestamp": {"dtype": "float32", "shape": [1]},
    "frame_index": {"dtype": "int64", "shape": [1]},
    "episode_index": {"dtype": "int64", "shape": [1]},
    "index": {"dtype": "int64", "shape": [1]},
    "task_index": {"dtype": "int64", "shape": [1]},
}
PATHS_2 = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
PATHS_3 = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


def picture(index, height=32):
    """Bars in the upper half, and red in the lower half."""
    image = np.zeros((height, 64, 3), np.uint8)
    image[: height // 2] = 255 * np.unpackbits(np.uint8(index % 256)).repeat(8)[:, None]
    image[height // 2 :, :, 0] = 255
    return image


def shown(images):
    """The index that each of `[N, H, W, 3]` pictures shows."""
    height, width = images.shape[1:3]
    bars = images[:, height // 4, width // 16 :: width // 8, 1]
    return np.packbits(bars > 127, axis=1)[:, 0].tolist()


def png(image):
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "PNG")
    return {"bytes": stream.getvalue(), "path": "frame.png"}


def write_video(file, indices, without=(), codec="libx264", pixels="yuv420p", height=32, **options):
    """Frame `t` shows `indices[t]`, and is dropped if `t` is in `without`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, FPS, options={"g": "4"} | options)
        stream.height, stream.width, stream.pix_fmt = height, 64, pixels
        for t, index in enumerate(indices):
            frame = av.VideoFrame.from_ndarray(picture(index, height), format="rgb24")
            frame.pts = t
            if t not in without:
                container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_table(file, table, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file, **options)


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def rows_of(episode, indices):
    index = np.array(indices)
    frame = index - index[0]
    columns = {
        IMAGE: [png(picture(255 - i)) for i in indices],
        "action": pa.array([[i, -i] for i in indices], pa.list_(pa.float32(), 2)),
        "action.grid": [(i + np.arange(6).reshape(2, 3)).tolist() for i in indices],
        "next.reward": pa.array([[i / 2] for i in indices], pa.list_(pa.float32())),
        "note": ["text"] * len(index),
        "timestamp": np.float32(frame / FPS),
        "frame_index": frame,
        "episode_index": np.full(len(index), episode),
        "index": index,
        "task_index": np.full(len(index), episode % len(TASKS)),
    }
    return pa.table(columns)


def write(root, version="v3.0", lengths=LENGTHS, per_file=3, task_column="task", **video):
    """Writes a dataset, and returns `root`. `video` is passed to `write_video`."""
    bounds = [0, *itertools.accumulate(lengths)]
    spans = list(itertools.starmap(range, itertools.pairwise(bounds)))
    info = {
        "codebase_version": version,
        "fps": FPS,
        "total_episodes": len(lengths),
        "total_frames": bounds[-1],
        "chunks_size": 2,
        "features": FEATURES,
    }
    (root / "meta").mkdir(parents=True)
    if version == "v3.0":
        _write_version_3(root, spans, per_file, video)
        tasks = pa.table({"task_index": range(len(TASKS)), task_column: TASKS})
        write_table(root / "meta/tasks.parquet", tasks)
    else:
        _write_version_2(root, spans, video)
    paths = PATHS_3 if version == "v3.0" else PATHS_2
    (root / "meta/info.json").write_text(json.dumps(info | paths))
    return root


def _write_version_2(root, spans, video):
    for number, span in enumerate(spans):
        fields = {"episode_chunk": number // 2, "episode_index": number, "video_key": VIDEO}
        write_table(root / PATHS_2["data_path"].format(**fields), rows_of(number, span))
        write_video(root / PATHS_2["video_path"].format(**fields), span, **video)
    episodes = [{"episode_index": i, "length": len(x)} for i, x in enumerate(spans)]
    write_lines(root / "meta/episodes.jsonl", episodes)
    tasks = [{"task_index": i, "task": x} for i, x in enumerate(TASKS)]
    write_lines(root / "meta/tasks.jsonl", tasks)


def _write_version_3(root, spans, per_file, video):
    """A video holds one episode more than a Parquet file does, and row groups straddle episodes."""
    listing = [{"episode_index": i, "length": len(x)} for i, x in enumerate(spans)]
    numbers = range(len(spans))

    def files(prefix, template, size):
        for count, first in enumerate(numbers[::size]):
            fields = {"chunk_index": count // 2, "file_index": count % 2}
            members = numbers[first : first + size]
            for number in members:
                listing[number] |= {f"{prefix}/{key}": x for key, x in fields.items()}
            yield root / PATHS_3[template].format(video_key=VIDEO, **fields), members

    for file, members in files("data", "data_path", per_file):
        table = pa.concat_tables(rows_of(number, spans[number]) for number in members)
        write_table(file, table, row_group_size=7)
    for file, members in files(f"videos/{VIDEO}", "video_path", per_file + 1):
        first = spans[members[0]].start
        write_video(file, range(first, spans[members[-1]].stop), **video)
        for number in members:
            listing[number][f"videos/{VIDEO}/from_timestamp"] = (spans[number].start - first) / FPS
            listing[number][f"videos/{VIDEO}/to_timestamp"] = (spans[number].stop - first) / FPS
    for count, part in enumerate((listing[:2], listing[2:])):
        file = root / f"meta/episodes/chunk-000/file-{count:03d}.parquet"
        write_table(file, pa.Table.from_pylist(part))
