"""Fills a buffer far larger than memory, samples it, checks every sampled row, and deletes it.

Run it under a memory cap, such as `systemd-run --scope -p MemoryMax=2G python -m benchmarks.large`.
"""

import argparse
import os
import pathlib
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxbuf
from benchmarks.disk import anonymous_megabytes
from jaxbuf import _chunks

STREAMS, FRAME, BATCHES = 16, (84, 84), 200


def frames(number):
    """Frames that differ with the step's number, in every pixel."""
    pixels = jnp.arange(np.prod(FRAME), dtype=np.uint32).reshape(FRAME) * 2 + 1
    return (number[:, None, None].astype(np.uint32) * np.uint32(2654435761) * pixels >> 24).astype(
        np.uint8
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=20)
    rows = int(parser.parse_args().gigabytes * 1e9 / np.prod(FRAME)) // STREAMS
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
        _chunks.drain()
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
        descriptors = len(os.listdir("/proc/self/fd"))
        print(f"{anonymous_megabytes():.0f} MB of memory, {descriptors} open files")
        buffer.close(state)
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
