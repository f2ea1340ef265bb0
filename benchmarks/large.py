"""Fills a buffer far larger than memory, samples it, checks every sampled row, and deletes it.

Run it under a memory cap, such as `systemd-run --scope -p MemoryMax=2G python -m benchmarks.large`.
"""

import argparse
import itertools
import os
import pathlib
import resource
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxbuf
from benchmarks import packed, recording
from benchmarks.disk import anonymous_megabytes
from jaxbuf._offload.host import registry

STREAMS, FRAME, BATCHES = 16, (84, 84), 200


def frames(number):
    """Frames that differ with the step's number, in every pixel."""
    pixels = jnp.arange(np.prod(FRAME), dtype=np.uint32).reshape(FRAME) * 2 + 1
    return (number[:, None, None].astype(np.uint32) * np.uint32(2654435761) * pixels >> 24).astype(
        np.uint8
    )


def _print_memory() -> None:
    descriptors, peak = len(os.listdir("/proc/self/fd")), resource.getrusage(resource.RUSAGE_SELF)
    print(f"{anonymous_megabytes():.0f} MB of memory, {descriptors} open files")
    print(f"{peak.ru_maxrss * 1024 / 1e6:.0f} MB resident at the peak, with mapped files")


def raw(rows: int) -> int:
    """Returns how many sampled rows were wrong."""
    with tempfile.TemporaryDirectory() as directory:
        storage = jaxbuf.Disk(directory, device_steps=30_000)
        buffer = jaxbuf.Buffer(rows * STREAMS, streams=STREAMS, storage=storage)

        def add(time, state):
            number = time * STREAMS + jnp.arange(STREAMS)
            return buffer.add(state, {"obs": frames(number), "number": number})

        begin, state = (
            time.perf_counter(),
            buffer.init({"obs": np.zeros(FRAME, np.uint8), "number": 0}),
        )
        state = jax.jit(lambda state: jax.lax.fori_loop(0, rows, add, state), donate_argnums=0)(
            state
        )
        jax.block_until_ready(state)
        registry.drain()
        sizes = [x.stat().st_size for x in pathlib.Path(directory).rglob("*.npy")]
        seconds = time.perf_counter() - begin
        print(f"{sum(sizes) / 1e9:.1f} GB in {len(sizes)} files, in {seconds:.0f} s")
        os.sync()

        times, wrong = [], 0
        for key in jax.random.split(jax.random.key(0), BATCHES):
            begin = time.perf_counter()
            state, batch = jax.block_until_ready(buffer.sample(state, key, 256))
            times.append(time.perf_counter() - begin)
            right = (batch.data["obs"] == frames(batch.data["number"])).all((1, 2)) & batch.mask
            wrong += int((~right).sum())
        print(f"256 rows in {1e3 * np.median(times):.1f} ms; {wrong} of {BATCHES * 256} rows wrong")
        _print_memory()
        buffer.close(state)
    return wrong


def recorded(count: int) -> int:
    """Repeats the recording `count` pieces long. Returns how many transitions were wrong."""
    played, each = recording.record(*recording.GAMES), packed.PIECE * recording.STREAMS
    table, pieces = played.transitions(), itertools.cycle(packed.pieces(played))
    with tempfile.TemporaryDirectory() as directory:
        storage = jaxbuf.Disk(directory, device_steps=30_000, compress=True)
        buffer = jaxbuf.Buffer(
            count * each, streams=recording.STREAMS, view=packed.stacked(), storage=storage
        )
        begin = time.perf_counter()
        state = buffer.init({name: x[0, 0] for name, x in played.steps.items()} | {"number": 0})
        for i, (steps, ends) in enumerate(itertools.islice(pieces, count)):
            number = np.arange(i * each, (i + 1) * each, dtype=np.int32).reshape(ends.shape)
            state = buffer.extend(state, steps | {"number": number}, terminated=ends)
        jax.block_until_ready(state)
        registry.drain()
        os.sync()
        seconds, stats = time.perf_counter() - begin, buffer.stats(state)
        sizes = [x.stat().st_size for x in pathlib.Path(directory).rglob("*.npy")]
        stored, moved = float(stats["stored_bytes"]), int(stats["disk_rows"])
        print(f"{int(stats['size']):,} frames in {seconds:.0f} s, {moved:,} of them on disk")
        print(f"{stored / 1e9:.3f} GB stored, {moved * np.prod(FRAME) / stored:.1f} times smaller")
        print(f"{sum(sizes) / 1e9:.3f} GB in {len(sizes)} files")

        times, wrong, numbers = [], 0, []
        for key in jax.random.split(jax.random.key(0), BATCHES):
            begin = time.perf_counter()
            state, batch = jax.block_until_ready(buffer.sample(state, key, 256))
            times.append(time.perf_counter() - begin)
            data = jax.device_get(batch.data)
            numbers.append(data.first["number"])
            due = {name: x[numbers[-1] % played.ends.size] for name, x in table.items()}
            stacks = np.stack([data.first["obs"], data.next["obs"]], 1)
            right = (stacks == played.frames[due["frames"]]).all((1, 2, 3, 4))
            right &= np.asarray(batch.mask) & (data.first["action"] == due["action"])
            right &= np.isclose(data.reward, due["reward"])
            right &= np.isclose(data.discount, due["discount"])
            wrong += int((~right).sum())
        print(f"256 transitions in {1e3 * np.median(times):.1f} ms")
        span = f"steps {np.min(numbers):,} to {np.max(numbers):,}"
        print(f"{wrong} of {BATCHES * 256} transitions wrong, from {span}")
        _print_memory()
        buffer.close(state)
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--gigabytes", type=float, default=20)
    sizes.add_argument(
        "--recorded",
        type=int,
        nargs="?",
        const=10_000_000,
        metavar="FRAMES",
        help="compress this many frames of real games instead (ten million); it needs ale-py",
    )
    arguments = parser.parse_args()
    if arguments.recorded is None:
        wrong = raw(int(arguments.gigabytes * 1e9 / np.prod(FRAME)) // STREAMS)
    elif arguments.recorded < 100_000:
        parser.error("--recorded needs 100000 frames or more, so that most leave the device")
    else:
        wrong = recorded(-(-arguments.recorded // (packed.PIECE * recording.STREAMS)))
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
