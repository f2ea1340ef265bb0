"""Going through a whole buffer, opening a checkpoint in place, and loading at size. Linux only."""

import concurrent.futures
import dataclasses
import multiprocessing
import pathlib
import tempfile
import threading
import time
from collections.abc import Callable

import jax
import numpy as np

import jaxbuf
from benchmarks.disk import BATCH, STREAMS, after, anonymous_megabytes, disk_buffer, evict, filled
from benchmarks.harness import Row, case, race, repeated
from benchmarks.workloads import ATARI, EPISODE, VECTOR


def iteration() -> list[Row]:
    rows = []
    plain = np.ones((ATARI.capacity, ATARI.row_bytes), np.uint8)
    with tempfile.TemporaryDirectory() as name:
        on_device = jaxbuf.Buffer(ATARI.capacity, streams=STREAMS)
        for buffer in (on_device, disk_buffer(ATARI, name, ATARI.capacity // 20)):
            state = filled(buffer, ATARI)
            piece = len(next(buffer.iter_rows(state)).mask)

            def ours(buffer=buffer, state=state) -> None:
                count = sum(len(x.data["obs"]) for x in buffer.iter_rows(state, progress=False))
                assert count == ATARI.capacity

            def copy(piece=piece) -> None:
                for begin in range(0, len(plain), piece):
                    plain[begin : begin + piece].copy()

            times = race({"ours": repeated(ours, 1), "copy": repeated(copy, 1)}, 5)
            title = f"Atari: `iter_rows`, `{type(buffer.storage).__name__}`, warm"
            costs = times["ours"] / 1e3, "a NumPy copy", times["copy"] / 1e3
            rows.append(Row(title, *costs, 0.7, unit="ms"))
            buffer.close(state)
    return rows


def in_new_process(function: Callable, *arguments):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def beyond_state(make: Callable) -> tuple[float, float]:
    """The peak MB that `make()` needs beyond its state, and the ms that a second call takes."""
    jax.block_until_ready(jax.numpy.ones(1) + 1)  # JAX's own start is not counted.
    readings, stop = [anonymous_megabytes()], threading.Event()

    def watch() -> None:
        while not stop.wait(0.005):
            readings.append(anonymous_megabytes())

    (watcher := threading.Thread(target=watch)).start()
    buffer, state = jax.block_until_ready(make())
    stop.set()
    watcher.join()
    held = sum(x.nbytes for x in jax.tree.leaves(state)) / 1e6
    buffer.close(state)
    begin = time.perf_counter()
    jax.block_until_ready(make())
    return max(readings) - readings[0] - held, 1e3 * (time.perf_counter() - begin)


def _first_batch(path: pathlib.Path):
    buffer, state = jaxbuf.open(path)
    return buffer, jax.block_until_ready(buffer.sample(state, jax.random.key(0), BATCH))[0]


def _opening_costs(path: pathlib.Path) -> tuple[float, float]:
    return beyond_state(lambda: _first_batch(path))


def opening() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        buffer, path = disk_buffer(ATARI, name, ATARI.capacity // 20), pathlib.Path(name, "saved")
        jaxbuf.save(path, buffer, state := filled(buffer, ATARI))
        buffer.close(state)
        memory, scratch = in_new_process(_opening_costs, path)[0], bytearray(2**20)

        def ours() -> None:
            buffer, state = _first_batch(path)
            buffer.close(state)

        def read() -> None:
            for file in path.rglob("*.npy"):
                with file.open("rb", buffering=0) as stream:
                    while stream.readinto(scratch):
                        pass

        warm = {"ours": repeated(ours, 1), "read": repeated(read, 1)}
        cold = {key: after(lambda: evict(path), runner) for key, runner in warm.items()}
        times = {"cold": race(cold, 3), "warm": race(warm, 3)}
    title = "Atari: `open` to the first batch"
    return [
        *(
            Row(f"{title}, {how}", x["ours"] / 1e3, "one read", x["read"] / 1e3, 1, unit="ms")
            for how, x in times.items()
        ),
        Row(f"{title}, memory beyond the state", memory, "the bound", 300, 1, unit="MB"),
    ]


def _loading_costs(loader: str, path: pathlib.Path, steps: int) -> tuple[float, float]:
    view = jaxbuf.Transitions(gamma=0.99)
    buffer = jaxbuf.Buffer(steps * 11 // 10, streams=8, view=view)
    load = getattr(jaxbuf.datasets, loader)
    return beyond_state(lambda: (buffer, load(buffer, path, progress=False)))


def _write_arrays(path: pathlib.Path, steps: int) -> None:
    data, number = VECTOR.random(steps), np.arange(steps)
    ends = {"terminals": number % EPISODE == EPISODE - 1, "timeouts": number < 0}
    np.savez(path, observations=data["obs"], actions=data["action"], rewards=data["reward"], **ends)


def _write_checkpoint(path: pathlib.Path, steps: int) -> None:
    buffer = jaxbuf.Buffer(steps, streams=STREAMS)
    jaxbuf.save(path, buffer, filled(buffer, dataclasses.replace(VECTOR, capacity=steps)))


def loading(loader: str, write: Callable) -> list[Row]:
    costs = []
    for steps in (500_000, 5_000_000):
        with tempfile.TemporaryDirectory() as name:
            write(path := pathlib.Path(name, "data.npz"), steps)
            costs.append(in_new_process(_loading_costs, loader, path, steps))
    (small_memory, small_time), (memory, milliseconds) = costs
    title, peer = f"vector: `{loader}`, 5e6 steps", "a tenth of the steps"
    return [
        Row(title, milliseconds, peer, small_time, 0.1, unit="ms"),
        Row(f"{title}, memory beyond the state", memory, peer, small_memory, 1, unit="MB"),
    ]


case("disk/iter-rows", iteration)
case("disk/open", opening)
case("disk/load-arrays", loading, "load_arrays", _write_arrays)
case("disk/load-checkpoint", loading, "load_checkpoint", _write_checkpoint)
