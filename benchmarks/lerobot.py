"""Batches from a converted LeRobot video dataset, beside LeRobot's own loader.

LeRobot pins an older PyTorch, so it runs in the interpreter that `JAXBUF_BENCH_LEROBOT` names.
"""

import contextlib
import itertools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jaxbuf
from benchmarks.harness import Row, best, case, race, repeated
from benchmarks.lerobot_peer import BATCH, CAMERA, KEYS, OFFSETS

INTERPRETER = "JAXBUF_BENCH_LEROBOT"


@contextlib.contextmanager
def _peer(python: str, root: pathlib.Path) -> Iterator[tuple[list[str], Callable[[str], float]]]:
    """Has LeRobot write `root`. Yields its settings, and a function that times one of them."""
    command = [python, "-m", "benchmarks.lerobot_peer", str(root)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(root.with_name("cache"))}
    environment.pop("PYTHONPATH", None)  # LeRobot needs its own versions of the packages.
    log = root.with_name("lerobot.log")
    options = {"cwd": pathlib.Path(__file__).parents[1], "env": environment, "text": True}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with log.open("w") as file, subprocess.Popen(command, stderr=file, **options, **pipes) as child:

        def answer():
            if line := child.stdout.readline():
                return json.loads(line)
            raise RuntimeError(f"LeRobot failed in {python}:\n{log.read_text()[-3000:]}")

        def ask(setting: str) -> float:
            print(setting, file=child.stdin, flush=True)
            return answer()

        yield answer(), ask


def _convert(root: pathlib.Path, converted: pathlib.Path) -> float:
    """Loads and saves the dataset, and returns the seconds that it took, compiling included."""
    begin = time.perf_counter()
    steps = json.loads((root / "meta/info.json").read_text())["total_frames"]
    storage = jaxbuf.Disk(root.with_name("scratch"), device_steps=0)
    buffer = jaxbuf.Buffer(steps, view=jaxbuf.Windows(OFFSETS), storage=storage)
    state = jaxbuf.datasets.load_lerobot(buffer, root, keys=KEYS, progress=False)
    jaxbuf.save(converted, buffer, state)
    buffer.close(state)
    return time.perf_counter() - begin


def _check_agreement(buffer: jaxbuf.Buffer, state, item: pathlib.Path) -> None:
    """Compares the second step's item with the one that LeRobot's reader gave."""
    steps = next(buffer.iter_episodes(state)).data
    with np.load(item) as theirs:
        assert np.array_equal(steps["action"][1:51], theirs["action"])
        images = 255 * theirs[CAMERA].transpose(0, 2, 3, 1)
        assert np.abs(steps[CAMERA][:2] - images).mean() < 1


def _megabytes(folder: pathlib.Path) -> float:
    return sum(x.stat().st_size for x in folder.rglob("*") if x.is_file()) / 1e6


def converted_batches() -> list[Row]:
    python = os.environ.get(INTERPRETER)
    if not python:
        print(f"LeRobot: skipped, since {INTERPRETER} names no interpreter", file=sys.stderr)
        return []
    with tempfile.TemporaryDirectory() as name:
        root, converted = pathlib.Path(name, "dataset"), pathlib.Path(name, "converted")
        with _peer(python, root) as (settings, ask):
            conversion = _convert(root, converted)
            buffer, state = jaxbuf.open(converted)
            _check_agreement(buffer, state, root.with_name("item.npz"))
            keys = itertools.cycle(list(jax.random.split(jax.random.key(0), 1000)))

            def ours() -> None:
                nonlocal state
                state, batch = buffer.sample(state, next(keys), BATCH)
                jax.block_until_ready(batch)

            peers = {setting: lambda setting=setting: ask(setting) for setting in settings}
            times = race({"ours": repeated(ours, 200), **peers}, 3)
            buffer.close(state)
        sizes = _megabytes(converted), "LeRobot's files", _megabytes(root)
        steps = buffer.capacity
    peer, theirs = best(times, "LeRobot")
    epoch = theirs / 1e3 * steps / BATCH
    work = f"LeRobot: 2 images and 50 actions, batches of {BATCH}, once converted"
    title = f"LeRobot: converting {steps:,} steps"
    return [
        Row(work, times["ours"], peer, theirs, 10, settings={x: times[x] for x in settings}),
        Row(title, 1e3 * conversion, "one epoch of LeRobot's loader", epoch, unit="ms"),
        Row(f"{title}, disk space", *sizes, unit="MB"),
    ]


case("robot/lerobot", converted_batches)
