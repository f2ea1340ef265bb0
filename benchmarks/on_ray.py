"""Four Ray actors of eight environments feed one buffer: jaxbuf's hub, or TorchRL's Ray actor.

This starts Ray, so it is no part of `make bench`. Run it with `make bench-ray`.
"""

import argparse
import contextlib
import functools
import os
import pathlib
import tempfile
import time

import jax
import numpy as np
import ray
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, RayReplayBuffer

import jaxbuf
from benchmarks import report
from benchmarks.__main__ import measure
from benchmarks.harness import Row, Runner, best, case, race
from benchmarks.workloads import PIXEL, VECTOR, Workload

ACTORS, ENVIRONMENTS = 4, 8
SECONDS = 0.5
"""About how long each contender's turn takes."""
OVER_RAY, OVER_GLOO = "TorchRL over Ray", "TorchRL over Gloo"
"""`RayReplayBuffer`'s transports: its default, and `"distributed"`, which bypasses Ray."""


@ray.remote(num_cpus=0)
class Actor:
    """Adds the same NumPy steps again and again. `length` is None for one step at a time."""

    def __init__(self) -> None:
        torch.set_num_threads(1)

    def connect(self, load: Workload, writer, clients: dict) -> None:
        self.load, self.writer, self.clients = load, writer, clients
        self.steps = functools.cache(load.random)

    def to_jaxbuf(self, length: int | None, calls: int) -> None:
        steps = self.steps(length, ENVIRONMENTS) if length else self.steps(ENVIRONMENTS)
        add = self.writer.extend if length else self.writer.add
        terminated = np.zeros(steps["done"].shape, bool)
        for _ in range(calls):
            add(steps, terminated=terminated)
        self.writer.flush()

    def to_torchrl(self, length: int | None, calls: int, setting: str) -> None:
        size = (length or 1) * ENVIRONMENTS
        steps = self.steps(size)
        for _ in range(calls):
            tensors = {name: torch.from_numpy(values) for name, values in steps.items()}
            self.clients[setting].extend(TensorDict(tensors, batch_size=[size]))


@functools.cache
def _actors() -> list:
    return [Actor.remote() for _ in range(ACTORS)]


def _runner(method: str, length: int | None, finish, *arguments) -> Runner:
    """Returns the seconds for each step of one environment, until all are in the buffer."""
    calls = 2

    def run() -> float:
        nonlocal calls
        begin = time.perf_counter()
        ray.get([getattr(actor, method).remote(length, calls, *arguments) for actor in _actors()])
        finish()
        seconds = (time.perf_counter() - begin) / calls
        calls = max(2, min(int(SECONDS / seconds), 30 * calls))
        return seconds / (ACTORS * ENVIRONMENTS * (length or 1))

    for _ in range(3):  # This compiles, and finds the number of calls.
        run()
    return run


def _torchrl(load: Workload, transport: str, stack: contextlib.ExitStack) -> RayReplayBuffer:
    storage = functools.partial(LazyTensorStorage, load.capacity)
    theirs = RayReplayBuffer(storage=storage, remote_config={"num_cpus": 0}, transport=transport)
    stack.callback(theirs.close)
    return theirs


def _race(load: Workload, lengths: tuple[int | None, ...]) -> dict[str, float]:
    view = jaxbuf.Transitions(gamma=0.99)
    buffer = jaxbuf.Buffer(load.capacity, streams=ACTORS * ENVIRONMENTS, view=view)
    with contextlib.ExitStack() as stack:
        replay = stack.enter_context(jaxbuf.ReplayBuffer(buffer, load.example()))
        hub = stack.enter_context(jaxbuf.ray.Hub(replay))
        over_ray = _torchrl(load, "ray", stack)
        peers = {}
        for length in lengths:
            peers[_named(OVER_RAY, length)] = over_ray
            # This transport takes batches of one size only, so each size needs a buffer.
            peers[_named(OVER_GLOO, length)] = _torchrl(load, "distributed", stack)
        for number, actor in enumerate(_actors()):
            writer = hub.writer(range(number * ENVIRONMENTS, (number + 1) * ENVIRONMENTS))
            clients = {setting: peer.client() for setting, peer in peers.items()}
            ray.get(actor.connect.remote(load, writer, clients))

        def written() -> None:
            jax.block_until_ready(replay.state)

        runners = {}
        for length in lengths:
            runners[_named("jaxbuf", length)] = _runner("to_jaxbuf", length, written)
            for setting in (_named(OVER_RAY, length), _named(OVER_GLOO, length)):
                runners[setting] = _runner("to_torchrl", length, lambda: None, setting)
        return race(runners, 5)


def _named(contender: str, length: int | None) -> str:
    return f"{contender}, {length:,} steps a call" if length else contender


def one_at_a_time() -> list[Row]:
    times = _race(VECTOR, (None,))
    work = "vector: 4 Ray actors of 8 environments, one step at a time"
    return [Row(work, times["jaxbuf"], *best(times, "TorchRL"), 10, unit="steps/s")]


def in_batches(load: Workload, lengths: tuple[int, ...]) -> list[Row]:
    """Returns a row for each of TorchRL's transports. Each contender gets its best length."""
    times = _race(load, lengths)
    for setting, microseconds in times.items():
        print(f"{load.name}: {setting}: {1e6 / microseconds:,.0f} steps/s")
    ours = best(times, "jaxbuf")[1]
    work = f"{load.name}: 4 Ray actors of 8 environments, in batches"
    return [
        Row(work, ours, peer, best(times, peer)[1], 1.5, unit="steps/s")
        for peer in (OVER_RAY, OVER_GLOO)
    ]


ON_RAY = {
    "writers/ray-steps": one_at_a_time,
    "writers/ray-vector": functools.partial(in_batches, VECTOR, (1024, 4096, 16384)),
    "writers/ray-pixel": functools.partial(in_batches, PIXEL, (64, 256, 1024)),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.on_ray", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {' '.join(ON_RAY)}")
    parser.add_argument("--save", type=pathlib.Path, help="keep the results, for benchmarks.report")
    arguments = parser.parse_args()
    for name, function in ON_RAY.items():
        case(name, function)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ray.init(
        address="local", include_dashboard=False, object_store_memory=2**31, log_to_driver=False
    )
    with tempfile.TemporaryDirectory() as directory:
        path = pathlib.Path(directory, "results.jsonl")
        measure(arguments.names or list(ON_RAY), path)
        if arguments.save:
            arguments.save.write_text(path.read_text())
        print(report.tables(report.read([path])))


if __name__ == "__main__":
    main()
