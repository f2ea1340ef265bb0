"""LeRobot's side of `benchmarks.lerobot`. It runs in LeRobot's interpreter, which has no JAX.

It writes a dataset, and prints the names of its loader's settings. Then, for each name that it
reads, it prints the seconds that one batch takes with that setting.
"""

import itertools
import json
import os
import pathlib
import sys
import time

import numpy as np

EPISODES, LENGTH, SIZE, FPS, BATCH = 24, 128, 96, 10, 64
CAMERA = "observation.image"
KEYS = (CAMERA, "observation.state", "action")
OFFSETS = {CAMERA: (-1, 0), "action": tuple(range(50))}
_NAME = "local/pusht-like"


def _scene(agent: np.ndarray, block: np.ndarray, angle: float) -> np.ndarray:
    """A round agent, a T-shaped block and its goal on a white ground, as in PushT."""
    y, x = np.mgrid[:SIZE, :SIZE]
    image = np.full((SIZE, SIZE, 3), 255, np.uint8)
    shapes = [((48, 48), np.pi / 4, (144, 238, 144)), (block, angle, (119, 136, 153))]
    for centre, turn, colour in shapes:
        point = (x - centre[0] + 1j * (y - centre[1])) * np.exp(-1j * turn)
        bar = (abs(point.real) < 12) & (abs(point.imag) < 3)
        stem = (abs(point.real) < 3) & (abs(point.imag - 10) < 10)
        image[bar | stem] = colour
    image[np.hypot(x - agent[0], y - agent[1]) < 4] = (65, 105, 225)
    return image


def _write(root: pathlib.Path) -> None:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    axes = ["height", "width", "channel"]
    features = {key: {"dtype": "float32", "shape": (2,), "names": None} for key in KEYS}
    features[CAMERA] = {"dtype": "video", "shape": (SIZE, SIZE, 3), "names": axes}
    dataset = LeRobotDataset.create(_NAME, FPS, features, root=root)
    random = np.random.default_rng(0)
    for _ in range(EPISODES):
        walk = random.uniform(30, 66, 5) + random.normal(size=(LENGTH + 1, 5)).cumsum(0)
        walk = walk.astype(np.float32)
        for now, after in itertools.pairwise(walk):
            step = _scene(now[:2], now[2:4], now[4] / 10), now[:2], after[:2]
            dataset.add_frame(dict(zip(KEYS, step, strict=True)) | {"task": "Push the block."})
        dataset.save_episode()
    dataset.finalize()


def _fastest_backend() -> str:
    """torchcodec keeps its decoders open, but loads only where FFmpeg is installed."""
    try:
        import torchcodec.decoders  # noqa: F401
    except (ImportError, RuntimeError, OSError):
        return "pyav"
    return "torchcodec"


def _open(root: pathlib.Path, backend: str):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    seconds = {key: [offset / FPS for offset in offsets] for key, offsets in OFFSETS.items()}
    return LeRobotDataset(_NAME, root, delta_timestamps=seconds, video_backend=backend)


def _loader(dataset, workers: int):
    """Each pass has a fixed number of batches, so the workers rest while jaxbuf is timed."""
    import torch

    sampler = torch.utils.data.RandomSampler(dataset, num_samples=BATCH * max(16, 4 * workers))
    return torch.utils.data.DataLoader(
        dataset, BATCH, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )


def _seconds_per_batch(loader) -> float:
    begin = time.perf_counter()
    count = sum(1 for _ in loader)
    return (time.perf_counter() - begin) / count


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What LeRobot and its encoders print must not mix with the answers.
    root, backend = pathlib.Path(sys.argv[1]), _fastest_backend()
    _write(root)
    dataset = _open(root, backend)
    cores = len(os.sched_getaffinity(0))
    loaders = {
        f"LeRobot, {backend}, {workers} workers": _loader(dataset, workers)
        for workers in (cores, 2 * cores, 0)
    }
    # The workers must be forked before this process decodes a video, or they share its decoder.
    for loader in loaders.values():
        _seconds_per_batch(loader)
    item = dataset[1]
    np.savez(root.with_name("item.npz"), **{key: item[key].numpy() for key in OFFSETS})
    print(json.dumps(list(loaders)), file=answers, flush=True)
    for line in sys.stdin:
        print(_seconds_per_batch(loaders[line.strip()]), file=answers, flush=True)


if __name__ == "__main__":
    main()
