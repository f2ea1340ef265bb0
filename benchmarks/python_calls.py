"""Calls from Python, beside TorchRL and cpprb."""

import dataclasses
import itertools
import logging
import tempfile

import jax
import numpy as np

import jaxbuf
from benchmarks import compiled, loops, workloads
from benchmarks.harness import Row, best, case, race, repeated
from benchmarks.workloads import EPISODE, VECTOR
from jaxbuf._offload.host import registry

# The workload of TorchRL's own replay benchmark.
SIZE, LIST_SIZE, BATCH, TRAJECTORY, POPULATE, ROW_BYTES = 10_000, 4000, 256, 123, 400, 3092
SAMPLERS = ("random", "no replacement", "prioritized", "slices")


def _data(count: int) -> dict:
    generator = np.random.default_rng(0)
    frames = generator.integers(0, 256, (count, 3, 32, 32), np.uint8)
    return {"a": generator.random((count, 5), np.float32), "b": {"c": frames}}


def _torchrl(sampler: str, storage: str, count: int):
    """An empty buffer, and `count` steps for it."""
    import torch
    from tensordict import TensorDict
    from torchrl import data as rl

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    kinds = {"tensor": rl.LazyTensorStorage, "memmap": rl.LazyMemmapStorage, "list": rl.ListStorage}
    size = LIST_SIZE if storage == "list" else SIZE
    count, common = min(count, size), {"storage": kinds[storage](size), "batch_size": BATCH}
    steps = TensorDict(jax.tree.map(torch.from_numpy, _data(count)), [count])
    if sampler == "prioritized":
        return rl.TensorDictPrioritizedReplayBuffer(alpha=1, beta=0.9, **common), steps
    if sampler == "slices":
        steps["traj"] = torch.arange(count) // TRAJECTORY
        draws = rl.SliceSampler(num_slices=8, traj_key="traj", cache_values=True)
    else:
        draws = rl.RandomSampler() if sampler == "random" else rl.SamplerWithoutReplacement()
    return rl.TensorDictReplayBuffer(sampler=draws, **common), steps


def _ours(sampler: str, storage, count: int):
    """An empty buffer, and a function that adds `count` steps that are on the device."""
    parts = {
        "random": {},
        "no replacement": {"sampler": jaxbuf.WithoutReplacement()},
        "prioritized": {"sampler": jaxbuf.Prioritized(1.0)},
        "slices": {"view": jaxbuf.Slices(32), "sampler": jaxbuf.Uniform("episodes")},
    }[sampler]
    steps, ends = jax.device_put((_data(count), np.arange(count) % TRAJECTORY == TRAJECTORY - 1))
    buffer = jaxbuf.Buffer(SIZE, storage=storage, **parts)
    example = jax.tree.map(lambda x: x[0], steps)
    replay = jaxbuf.ReplayBuffer(buffer, example, batch_size=8 if sampler == "slices" else BATCH)
    return replay, lambda: replay.extend(steps, terminated=ends if sampler == "slices" else None)


def _wait(replay) -> None:
    jax.block_until_ready(replay.state)


def _draw(replay, iterate: bool, wait):
    if not iterate:
        return lambda: wait(replay.sample())
    batches = itertools.chain.from_iterable(map(iter, itertools.repeat(replay)))
    return lambda: wait(next(batches))


def torchrl(sampler: str) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        storages = {
            "device": jaxbuf.Device(),
            "disk": jaxbuf.Disk(directory, device_steps=SIZE // 20),
        }
        # As in TorchRL's benchmark: no slices from a list, and none in an iterator.
        peers = ("tensor", "memmap") if sampler == "slices" else ("tensor", "memmap", "list")
        for action in (
            ("sample", "populate") if sampler == "slices" else ("sample", "iterate", "populate")
        ):
            populate, runners = action == "populate", {}
            count = POPULATE if populate else SIZE
            for name, storage in storages.items():
                replay, extend = _ours(sampler, storage, count)
                for _ in range(SIZE // count):
                    extend()
                if populate:
                    work = lambda extend=extend, replay=replay: (extend(), _wait(replay))  # noqa: E731
                else:
                    work = _draw(replay, action == "iterate", lambda x: x.mask.block_until_ready())
                runners[name] = repeated(work, 50, registry.drain)
            for name in peers:
                peer, steps = _torchrl(sampler, name, count)
                for _ in range(1 if name == "list" else SIZE // count):
                    peer.extend(steps)
                work = (
                    (lambda p=peer, s=steps: p.extend(s))
                    if populate
                    else _draw(peer, action == "iterate", id)
                )
                runners[f"TorchRL, {name}"] = repeated(work, 1 if name == "list" else 50)
            runners["limit"] = workloads.limit(
                SIZE, ROW_BYTES, *((count, 0) if populate else (0, BATCH))
            )
            times, title, memmap = race(runners, 7), f"{action}, {sampler}", "TorchRL, memmap"
            least, each = times["limit"], {name: times[f"TorchRL, {name}"] for name in peers}
            goal = 1 if populate else 2
            rows += [
                Row(title, times["device"], *best(times, "TorchRL"), 2, least, settings=each),
                Row(f"{title}, `Disk`", times["disk"], memmap, times[memmap], goal, least),
            ]
    return rows


def _cpprb_layout() -> dict:
    return {
        name: {"shape": shape or 1, "dtype": np.dtype(dtype).type}
        for name, shape, dtype in VECTOR.leaves
    }


def add_one_step() -> list[Row]:
    import cpprb

    step = jax.tree.map(lambda x: x[0], VECTOR.random(1))
    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(VECTOR.capacity), step)
    peer = cpprb.ReplayBuffer(VECTOR.capacity, _cpprb_layout())
    ours = repeated(lambda: replay.add(step), 5000, lambda: _wait(replay))
    theirs = repeated(lambda: peer.add(**step), 5000)
    limit = workloads.limit(VECTOR.capacity, VECTOR.row_bytes, 1, 0)
    times = race({"ours": ours, "cpprb": theirs, "limit": limit})
    return [Row("vector: add one step", times["ours"], "cpprb", times["cpprb"], 2, times["limit"])]


class NumpyRing:
    """The buffer of a single-file agent: an array for each field, and a stored next observation."""

    def __init__(self, rows: int, fields: dict[str, np.ndarray]) -> None:
        self.arrays = {x: np.ones((rows, *y.shape), y.dtype) for x, y in fields.items()}
        self.flat = {x: y.reshape(-1, *y.shape[2:]) for x, y in self.arrays.items()}
        self.rows, self.cursor = rows, 0
        self.generator = np.random.default_rng(0)

    def add(self, **fields: np.ndarray) -> None:
        for name, value in fields.items():
            self.arrays[name][self.cursor] = value
        self.cursor = (self.cursor + 1) % self.rows

    def sample(self, items: int) -> dict[str, np.ndarray]:
        index = self.generator.integers(len(self.flat["obs"]), size=items)
        return {name: x.take(index, axis=0) for name, x in self.flat.items()}


def python_loop() -> list[Row]:
    """Each turn adds a step of 8 environments, samples, and waits for a small jitted function."""
    load, streams = dataclasses.replace(VECTOR, leaves=VECTOR.leaves[:3]), 8
    step = load.random(streams)
    flags = itertools.cycle(np.asarray(workloads.episode_ends(np.arange(EPISODE), streams)))
    never = np.zeros(streams, bool)

    def error(obs, action, reward, discount, following):
        return (reward + discount * following.sum(1) - obs.sum(1) - action.sum(1)).mean()

    @jax.jit
    def from_transitions(data):
        first = data.first
        return error(first["obs"], first["action"], data.reward, data.discount, data.next["obs"])

    @jax.jit
    def from_fields(data):
        discount = 0.99 * ~data["terminated"]
        return error(data["obs"], data["action"], data["reward"], discount, data["next_obs"])

    view = jaxbuf.Transitions(gamma=0.99)
    buffer = jaxbuf.Buffer(load.capacity, streams=streams, view=view)
    replay = jaxbuf.ReplayBuffer(buffer, batch_size=BATCH)
    replay.state = loops.fill(buffer, load)
    ring = NumpyRing(
        load.capacity // streams, step | {"next_obs": step["obs"], "terminated": never}
    )

    def ours() -> None:
        replay.add(step, terminated=next(flags), truncated=never)
        from_transitions(replay.sample().data).block_until_ready()

    def theirs() -> None:
        ring.add(**step, next_obs=step["obs"], terminated=next(flags))
        from_fields(ring.sample(BATCH)).block_until_ready()

    times = race({"ours": repeated(ours, 1000), "ring": repeated(theirs, 1000)})
    title = "vector: add 8 steps, sample 256 transitions into a jitted function"
    return [Row(title, times["ours"], "NumPy ring", times["ring"], 1 / 1.5)]


def cpprb_prioritized() -> list[Row]:
    import cpprb

    work, steps = compiled.PRIORITIZED, VECTOR.random(128)
    peer = cpprb.PrioritizedReplayBuffer(VECTOR.capacity, _cpprb_layout(), alpha=0.6)
    for _ in range(VECTOR.capacity // 128):
        peer.add(**steps)

    def iteration() -> None:
        peer.add(**steps)
        batch = peer.sample(256)
        peer.update_priorities(batch["indexes"], batch["reward"][:, 0] / 64 + 0.1)

    ours = compiled.runner(loops.ours(work), work)
    times = race({"ours": ours, "cpprb": repeated(iteration, 200), "limit": compiled.limit(work)})
    title = "vector: prioritized, with update"
    return [Row(title, times["ours"], "cpprb", times["cpprb"], 3, times["limit"])]


def torchrl_slices() -> list[Row]:
    import torch
    from tensordict import TensorDict
    from torchrl import data as rl

    work = compiled.SHORT_SLICES

    def steps(count: int) -> TensorDict:
        values = jax.tree.map(torch.from_numpy, VECTOR.random(work.streams, count))
        ends = (np.arange(count) + 37 * np.arange(work.streams)[:, None]) % EPISODE == EPISODE - 1
        return TensorDict(
            values | {"done": torch.from_numpy(ends[..., None])}, [work.streams, count]
        )

    runners, step = {"ours": compiled.runner(loops.ours(work), work)}, steps(1)
    for cache in (False, True):
        sampler = rl.SliceSampler(
            slice_len=32, end_key="done", truncated_key=None, cache_values=cache
        )
        storage = rl.LazyTensorStorage(VECTOR.capacity, ndim=2)
        peer = rl.ReplayBuffer(storage=storage, sampler=sampler, batch_size=256)
        peer.extend(steps(VECTOR.capacity // work.streams))
        name = f"TorchRL, cache {'on' if cache else 'off'}"
        runners[name] = repeated(lambda peer=peer: (peer.extend(step), peer.sample()), 10)
    times, title = race(runners | {"limit": compiled.limit(work)}), "vector: 8 slices of 32"
    return [Row(title, times["ours"], *best(times, "TorchRL"), 30, times["limit"])]


case("loop/torchrl-slices", torchrl_slices)
case("loop/cpprb-prioritized", cpprb_prioritized)
for _sampler in SAMPLERS:
    case(f"python/{_sampler.replace(' ', '-')}", torchrl, _sampler)
case("python/add-one", add_one_step)
case("python/loop", python_loop)
