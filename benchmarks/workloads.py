"""The steps that the benchmarks store, and the hardware's limit for moving them."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Runner, repeated

EPISODE = 200
_POOL = 2


@dataclasses.dataclass(frozen=True)
class Workload:
    """A structure of step, and a capacity."""

    name: str
    leaves: tuple[tuple[str, tuple[int, ...], str], ...]
    capacity: int

    def example(self) -> dict:
        return {name: np.zeros(shape, dtype) for name, shape, dtype in self.leaves}

    @property
    def row_bytes(self) -> int:
        return sum(x.nbytes for x in self.example().values())

    def random(self, *leading: int) -> dict:
        """NumPy steps with these leading axes."""
        generator = np.random.default_rng(0)
        return {
            name: generator.integers(
                0, 2 if dtype == "bool" else 256, (*leading, *shape), np.uint8
            ).astype(dtype)
            for name, shape, dtype in self.leaves
        }

    def pool(self, *leading: int) -> dict:
        """A few steps on the device, for `pick`."""
        return jax.device_put(self.random(_POOL, *leading))


def pick(pool: dict, clock: jax.Array) -> dict:
    """A step that changes with the clock, so that no work on it can leave the loop."""
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, clock & (_POOL - 1), keepdims=False), pool
    )


def episode_ends(clock, streams: int):
    """Each stream ends an episode every `EPISODE` steps, at its own time."""
    return (
        jax.lax.rem(jnp.asarray(clock)[..., None] + 37 * jnp.arange(streams), EPISODE)
        == EPISODE - 1
    )


_TAIL = (("reward", (), "float32"), ("done", (), "bool"))
VECTOR = Workload("vector", (("obs", (17,), "float32"), ("action", (6,), "float32"), *_TAIL), 2**20)
PIXEL = Workload("pixel", (("obs", (32, 32, 3), "uint8"), ("action", (), "int32"), *_TAIL), 2**18)
# A humanoid's step in FastTD3, which runs thousands of environments: 856 bytes.
_HUMANOID = (("obs", (151,), "float32"), ("action", (61,), "float32"))
WIDE = Workload("wide", (*_HUMANOID, _TAIL[0], ("discount", (), "float32")), 2**20)
ATARI = Workload("Atari", (("obs", (84, 84), "uint8"), ("action", (), "int32"), _TAIL[0]), 600_000)


@functools.lru_cache(maxsize=1)
def _memory(rows: int, row_bytes: int) -> np.ndarray:
    return np.ones((rows, row_bytes), np.uint8)


def limit(capacity: int, row_bytes: int, added: int, items: int, length: int = 1) -> Runner:
    """A plain copy of `added` rows in, and a `numpy.take` of `items` runs of `length` rows out."""
    memory, generator = _memory(capacity, row_bytes), np.random.default_rng(0)
    runs = memory[: capacity // length * length].reshape(-1, length * row_bytes)
    out, new = np.empty((items, runs.shape[1]), np.uint8), np.ones((added, row_bytes), np.uint8)
    draws = itertools.cycle(generator.integers(len(runs), size=(4096, items)))
    cursors = itertools.cycle(range(0, capacity - added + 1, max(added, 1)))

    def work() -> None:
        if added:
            cursor = next(cursors)
            memory[cursor : cursor + added] = new
        if items:
            runs.take(next(draws), axis=0, out=out, mode="clip")

    return repeated(work, min(2000, 1 + 2**27 // ((added + items * length) * row_bytes)))
