"""A local writer of 8 of a buffer's 64 streams, beside a buffer that has only those 8."""

import jax
import numpy as np

import jaxbuf
from benchmarks.harness import Row, case, race, repeated
from benchmarks.workloads import EPISODE, PIXEL, VECTOR, Workload

OWN, STREAMS, LENGTH = 8, 64, 50


def local(load: Workload, count: int) -> list[Row]:
    steps = load.random(LENGTH, OWN)
    time = np.arange(LENGTH * OWN).reshape(LENGTH, OWN)
    flags = {"terminated": time % EPISODE == EPISODE - 1}

    def replay(streams: int) -> jaxbuf.ReplayBuffer:
        """Each stream has the same number of rows in both buffers."""
        view = jaxbuf.Transitions(gamma=0.99)
        buffer = jaxbuf.Buffer(load.capacity // STREAMS * streams, streams=streams, view=view)
        return jaxbuf.ReplayBuffer(buffer, load.example())

    def extending(target, replay: jaxbuf.ReplayBuffer):
        def finish() -> None:
            jax.block_until_ready(replay.state)

        return repeated(lambda: target.extend(steps, **flags), count, finish)

    with replay(STREAMS) as wide, replay(OWN) as narrow:
        writer = wide.writer(range(OWN, 2 * OWN))
        times = race({"writer": extending(writer, wide), "extend": extending(narrow, narrow)})
    work = f"{load.name}: a writer of {OWN} of {STREAMS} streams adds {LENGTH} steps to each"
    return [Row(work, times["writer"], f"`extend` on {OWN} streams", times["extend"], 1 / 1.3)]


case("writers/local-vector", local, VECTOR, 1000)
case("writers/local-pixel", local, PIXEL, 400)
