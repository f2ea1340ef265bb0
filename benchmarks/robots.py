"""Action chunks beside images, OGBench's goals, and loading episodes at size. Linux only."""

import dataclasses
import functools
import pathlib
import re
import tempfile

import jax
import numpy as np

import jaxbuf
from benchmarks import whole
from benchmarks.harness import Row, best, case, race, repeated, scanned
from jaxbuf._offload.host import registry

EPISODE, STEPS, CHUNK = 200, 40_000, 50
WINDOWS = jaxbuf.Windows({"image": [-1, 0], "action": range(CHUNK)})
GOAL_BATCH, SUBGOAL_STEPS, DISCOUNT, FRAMES = 1024, 25, 0.99, 3
GOALS_PAGE = pathlib.Path(__file__).parents[1] / "docs" / "how-to" / "goals.md"


def _robot_steps(count: int) -> dict[str, np.ndarray]:
    """Random steps with the shapes of PushT's."""
    rng = np.random.default_rng(0)
    action, state = rng.random((2, count, 2), np.float32)
    image = rng.integers(256, size=(count, 96, 96, 3), dtype=np.uint8)
    return {"action": action, "image": image, "state": state}


def _loaded(steps: dict[str, np.ndarray], view, storage, final=()):
    count = len(next(iter(steps.values())))
    lengths = {name: EPISODE - 1 if final and name not in final else EPISODE for name in steps}
    episodes = (
        {name: x[begin : begin + lengths[name]] for name, x in steps.items()}
        for begin in range(0, count, EPISODE)
    )
    buffer = jaxbuf.Buffer(count, view=view, storage=storage)
    state = jaxbuf.datasets.load_episodes(buffer, episodes, final=final, progress=False)
    registry.drain()
    return buffer, state


def chunks() -> list[Row]:
    steps, rng, size = _robot_steps(STEPS), np.random.default_rng(0), 64
    with tempfile.TemporaryDirectory() as name:
        buffer, state = _loaded(steps, WINDOWS, jaxbuf.Disk(name, device_steps=0))
        for leaf, values in steps.items():
            np.save(f"{name}/{leaf}.npy", values)
        # As plain arrays, the maps skip the Python code of the class `memmap`.
        files = {x: np.asarray(np.load(f"{name}/{x}.npy", mmap_mode="r")) for x in steps}
        del steps

        def memmap(take) -> None:
            row = rng.integers(STEPS, size=size)
            first = (row - row % EPISODE)[:, None]
            rows = {
                "image": np.maximum(row[:, None] + np.arange(-1, 1), first),
                "action": np.minimum(row[:, None] + np.arange(CHUNK), first + EPISODE - 1),
                "state": row,
            }
            jax.block_until_ready(jax.device_put({x: take(files[x], rows[x]) for x in rows}))

        with jaxbuf.ReplayBuffer(buffer, batch_size=size) as replay:
            replay.state = state
            take = functools.partial(np.take, axis=0, mode="clip")
            runners = {
                "ours": repeated(lambda: jax.block_until_ready(replay.sample().data), 300),
                "memmap, indexed": repeated(lambda: memmap(lambda x, rows: x[rows]), 300),
                "memmap, take": repeated(lambda: memmap(take), 300),
            }
            times = race(runners)
    title = "robot: 2 images and 50 actions, 64 items, `Disk`, warm"
    return [Row(title, times["ours"], "`numpy.memmap`", best(times, "memmap")[1], 1)]


def actions_alone() -> list[Row]:
    steps = _robot_steps(STEPS)
    without = {name: x for name, x in steps.items() if name != "image"}
    with tempfile.TemporaryDirectory() as name:
        storage = jaxbuf.Disk(name, device_steps=0)
        loaded = [_loaded(x, jaxbuf.Steps(), storage) for x in (steps, without)]

        def go_through(buffer, state) -> None:
            rows = buffer.iter_rows(state, leaves=["action"], progress=False)
            assert sum(len(x.data["action"]) for x in rows) == STEPS

        runners = (repeated(functools.partial(go_through, *x), 20) for x in loaded)
        times = race(dict(zip(("with", "without"), runners, strict=True)))
        for buffer, state in loaded:
            buffer.close(state)
    title = 'robot: `iter_rows(leaves=["action"])` beside images, `Disk`, warm'
    return [Row(title, times["with"], "the buffer without images", times["without"], 0.5)]


@dataclasses.dataclass
class NumpyGoals:
    """The hierarchical batch in NumPy, as OGBench computes it. Frames are stacked beforehand."""

    observations: np.ndarray
    actions: np.ndarray

    def __post_init__(self) -> None:
        rows = np.arange(len(self.actions))
        self.steps = rows[rows % EPISODE != EPISODE - 1]
        self.last_steps = rows[rows % EPISODE == EPISODE - 2]
        self.rng = np.random.default_rng(0)

    def sample(self) -> dict[str, np.ndarray]:
        rng, size = self.rng, GOAL_BATCH
        row, anywhere = self.steps[rng.integers(len(self.steps), size=(2, size))]
        last = self.last_steps[np.searchsorted(self.last_steps, row)]
        kind, share = rng.random((2, size))
        later = np.minimum(row + rng.geometric(1 - DISCOUNT, size), last)
        value = np.where(kind < 0.2, row, np.where(kind < 0.7, later, anywhere))
        high = np.round(np.minimum(row + 1, last) * share + last * (1 - share)).astype(int)
        low = np.minimum(row + SUBGOAL_STEPS, last)
        rows = {
            "observations": row,
            "next_observations": row + 1,
            "value_goals": value,
            "high_actor_goals": high,
            "low_actor_goals": low,
            "high_actor_targets": np.minimum(low, high),
        }
        batch = {name: self.observations.take(x, axis=0, mode="clip") for name, x in rows.items()}
        reached = (value == row).astype(np.float32)
        actions = self.actions.take(row, axis=0)
        return batch | {"actions": actions, "rewards": reached - 1, "masks": 1 - reached}


def _recipe():
    """The manual's own `hierarchical_batch`."""
    blocks = re.findall(r"```python\n(.*?)```", GOALS_PAGE.read_text(), re.DOTALL)
    names = {"jax": jax, "jnp": jax.numpy, "jaxbuf": jaxbuf}
    exec(next(x for x in blocks if x.startswith("def hierarchical_batch")), names)
    return names["hierarchical_batch"]


def _race_goals(steps: dict[str, np.ndarray], stack, plain: NumpyGoals, count: int):
    view = jaxbuf.Transitions(gamma=DISCOUNT, reward=None, stack=stack)
    buffer, state = _loaded(steps, view, jaxbuf.Device(), final=["obs"])
    sample = functools.partial(_recipe(), buffer, batch_size=GOAL_BATCH)
    # The batch is part of the loop's carry, so every iteration has to write all of it.
    carry = jax.jit(sample, donate_argnums=0)(state, jax.random.key(0))
    runners = {
        "ours": scanned(lambda carry, key: sample(carry[0], key), carry, count),
        "numpy": repeated(lambda: jax.block_until_ready(jax.device_put(plain.sample())), count),
    }
    times = race(runners)
    return times["ours"], "NumPy and `device_put`", times["numpy"]


def state_goals() -> list[Row]:
    """The sizes are those of OGBench's ant mazes."""
    rng = np.random.default_rng(0)
    steps = {
        name: rng.random((1_000_000, x), np.float32) for name, x in (("obs", 29), ("action", 8))
    }
    costs = _race_goals(steps, None, NumpyGoals(steps["obs"], steps["action"]), 300)
    return [Row("OGBench's hierarchical batch of 1,024: states", *costs, 2)]


def pixel_goals() -> list[Row]:
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(STEPS, 64, 64, 3), dtype=np.uint8)
    steps = {"obs": frames, "action": rng.random((STEPS, 8), np.float32)}
    row = np.arange(STEPS)
    stacked_rows = np.maximum(
        row[:, None] + np.arange(1 - FRAMES, 1), (row - row % EPISODE)[:, None]
    )
    rows = []
    for axis, layout in ((-2, "frames beside channels"), (0, "frames first")):
        stacks = np.ascontiguousarray(np.moveaxis(frames[stacked_rows], 1, axis if axis else 1))
        stack = {"obs": jaxbuf.Stack(FRAMES, axis=axis)}
        costs = _race_goals(steps, stack, NumpyGoals(stacks, steps["action"]), 4)
        rows.append(Row(f"OGBench's hierarchical batch of 1,024: pixels, {layout}", *costs, 2))
    return rows


def _loading_costs(episodes: int) -> tuple[float, float]:
    episode = _robot_steps(EPISODE)
    with tempfile.TemporaryDirectory() as name:
        storage = jaxbuf.Disk(name, device_steps=0)
        buffer = jaxbuf.Buffer(episodes * EPISODE, view=WINDOWS, storage=storage)

        def load():
            source = (jax.tree.map(np.copy, episode) for _ in range(episodes))
            state = jaxbuf.datasets.load_episodes(buffer, source, progress=False)
            registry.drain()
            return buffer, state

        return whole.beyond_state(load)


def loading() -> list[Row]:
    small, large = (whole.in_new_process(_loading_costs, episodes) for episodes in (50, 500))
    title, peer = "robot: `load_episodes` of 500 episodes, `Disk`", "a tenth of the episodes"
    return [
        Row(title, large[1], peer, small[1], 0.1, unit="ms"),
        Row(f"{title}, memory beyond the state", large[0], peer, small[0], 1, unit="MB"),
    ]


case("robot/chunks", chunks)
case("robot/actions-alone", actions_alone)
case("robot/goals-states", state_goals)
case("robot/goals-pixels", pixel_goals)
case("robot/load-episodes", loading)
