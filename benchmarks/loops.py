"""One iteration of a training loop's buffer work, for jaxbuf, Flashbax and Brax."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxbuf
import jaxbuf.flashbax
from benchmarks.workloads import Workload, episode_ends, pick


@dataclasses.dataclass(frozen=True)
class Work:
    """Add `steps` steps to each stream, and sample `items` items.

    `kind` is "steps", "prioritized", "transitions" or "slices".
    """

    load: Workload
    kind: str = "steps"
    streams: int = 128
    steps: int = 1
    items: int = 256
    length: int = 1
    n: int = 1
    sample_first: bool = False


class Loop(NamedTuple):
    """`body(carry, key)` is one iteration. `start()` gives a carry with a full buffer."""

    body: Callable
    start: Callable[[], Any]


def _loop(work: Work, add: Callable, sample: Callable, full: Callable, pool: dict) -> Loop:
    """The batch stays in the carry, or XLA would drop the gather."""

    def body(carry, key):
        state, batch, pool, clock = carry
        if work.sample_first:
            state, batch = sample(state, key)
        if work.steps:
            state = add(state, pick(pool, clock), clock)
        if not work.sample_first:
            state, batch = sample(state, key)
        return state, batch, pool, clock + 1

    def start():
        state = full()
        shapes = jax.eval_shape(sample, state, jax.random.key(0))[1]
        batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return state, batch, jax.tree.map(jnp.copy, pool), jnp.int32(0)

    return Loop(body, start)


def _priorities(data: dict) -> jax.Array:
    return data["reward"] / 64 + 0.1


def buffer_for(work: Work, **more) -> jaxbuf.Buffer:
    parts = {
        "steps": {},
        "prioritized": {"sampler": jaxbuf.Prioritized(0.6)},
        "transitions": {"view": jaxbuf.Transitions(work.n, gamma=0.99)},
        "slices": {"view": jaxbuf.Slices(work.length)},
    }[work.kind]
    return jaxbuf.Buffer(work.load.capacity, streams=work.streams, **parts | more)


def fill(buffer: jaxbuf.Buffer, load: Workload, share: float = 1):
    """A state in which this share of the rows has been written."""
    streams, rows = buffer.streams, int(share * buffer.capacity) // buffer.streams
    count = min(rows, max(1, 2**22 // (streams * load.row_bytes)))

    def write(state, steps):
        def piece(i, state):
            return buffer.extend(
                state, steps, terminated=episode_ends(i * count + jnp.arange(count), streams)
            )

        return lax.fori_loop(0, -(-rows // count), piece, state)

    return jax.jit(write, donate_argnums=0)(
        buffer.init(load.example()), load.random(count, streams)
    )


def from_randint(key, items: int, most):
    stream = jax.random.randint(key, (items,), 0, len(most))
    return stream, jax.random.randint(jax.random.fold_in(key, 1), (items,), 0, most[stream])


def from_one_call(key, items: int, most):
    first, second = jax.random.uniform(key, (2, items))
    stream = (first * len(most)).astype(jnp.int32)
    return stream, (second * most[stream]).astype(jnp.int32)


def recent(buffer: jaxbuf.Buffer, state, key, items: int, numbers: Callable = from_randint):
    """A sampler on the public API: uniform over each stream's newest 1,000 items."""
    count = buffer.num_items(state, per_stream=True)
    stream, back = numbers(key, items, jnp.minimum(count, 1000))
    return buffer.read(state, buffer.index(state, stream, -1 - back))


def ours(work: Work, draw: Callable = jaxbuf.Buffer.sample, share: float = 1, **more) -> Loop:
    """With episode flags wherever the view respects episodes."""
    buffer = buffer_for(work, **more)

    def add(state, step, clock):
        clock = clock if work.steps == 1 else clock * work.steps + jnp.arange(work.steps)
        ends = episode_ends(clock, work.streams) if work.kind in ("transitions", "slices") else None
        return (buffer.add if work.steps == 1 else buffer.extend)(state, step, terminated=ends)

    def sample(state, key):
        state, batch = draw(buffer, state, key, work.items)
        if work.kind != "prioritized":
            return state, (batch.data, batch.mask)
        state = buffer.update_priorities(state, batch.index, _priorities(batch.data))
        return state, (batch.data, batch.mask, batch.probability)

    pool = work.load.pool(*([work.steps] if work.steps > 1 else []), work.streams)
    return _loop(work, add, sample, lambda: fill(buffer, work.load, share), pool)


def _from_factory(fbx, work: Work) -> tuple[Any, tuple[int, ...]]:
    """A buffer with Flashbax's interface, and the leading axes that its `add` prefers."""
    capacity, streams, steps = work.load.capacity, work.streams, max(work.steps, 1)
    leading = (streams * steps,)
    with warnings.catch_warnings(action="ignore"):
        if work.kind == "steps":
            buffer = fbx.make_item_buffer(capacity, 1, work.items, add_batches=True)
        elif work.kind == "prioritized":
            buffer = fbx.make_prioritised_item_buffer(capacity, 1, work.items, add_batches=True)
        elif work.kind == "transitions":
            buffer = fbx.make_flat_buffer(capacity, 1, work.items, True, streams)
            leading = (streams, steps)
        else:
            rows, leading = capacity // streams, (streams, steps)
            buffer = fbx.make_trajectory_buffer(
                streams, work.items, work.length, 1, work.length, None, rows
            )
    return buffer, leading


def _sample_and_update(buffer, work: Work, state, key):
    batch = buffer.sample(state, key)
    if work.kind == "prioritized":
        state = buffer.set_priorities(state, batch.indices, _priorities(batch.experience))
    return state, batch.experience  # With `probabilities` too, Flashbax would copy its tree.


def adapter(work: Work) -> Loop:
    """The loop of `flashbax`, with the import changed."""
    buffer, leading = _from_factory(jaxbuf.flashbax, work)

    def full():
        def write(state, steps):
            count = -(-work.load.capacity // math.prod(leading))
            return lax.fori_loop(0, count, lambda _, x: buffer.add(x, steps), state)

        empty = buffer.init(work.load.example())
        return jax.jit(write, donate_argnums=0)(empty, work.load.random(*leading))

    sample = functools.partial(_sample_and_update, buffer, work)
    return _loop(
        work, lambda x, step, _: buffer.add(x, step), sample, full, work.load.pool(*leading)
    )


def brax(work: Work, share: float) -> Loop:
    """Brax's uniform queue, of which `share` is filled. It keeps each step as one float32 row."""
    from brax.training.replay_buffers import UniformSamplingQueue

    example = jax.tree.map(jnp.asarray, work.load.example())
    queue = UniformSamplingQueue(work.load.capacity, example, work.items)

    def start():
        state = queue.init(jax.random.PRNGKey(0))
        position = jnp.int32(share * work.load.capacity)
        return state.replace(data=jnp.ones_like(state.data), insert_position=position)

    def add(state, step, clock):
        return queue.insert_internal(state, step)

    def sample(state, key):  # Its key is part of its state.
        return queue.sample_internal(state)

    return _loop(work, add, sample, start, work.load.pool(work.streams))


def flashbax(work: Work, tree: str = "cpu") -> Loop:
    """`tree` picks the sum tree's code."""
    import flashbax as fbx
    from flashbax.buffers import prioritised_trajectory_buffer as prioritised

    capacity, (buffer, leading) = work.load.capacity, _from_factory(fbx, work)

    def with_tree(function, tree=tree):
        # Its factories refuse the code for a device that is absent, though it runs anywhere.
        def call(*arguments):
            usual = prioritised.SET_BATCH_FN["cpu"]
            prioritised.SET_BATCH_FN["cpu"] = prioritised.SET_BATCH_FN[tree]
            try:
                return function(*arguments)
            finally:
                prioritised.SET_BATCH_FN["cpu"] = usual

        return call

    @with_tree
    def add(state, step, clock):
        return buffer.add(state, step)

    sample = with_tree(functools.partial(_sample_and_update, buffer, work))

    def full():
        state = buffer.init(jax.tree.map(jnp.asarray, work.load.example()))
        if work.kind == "prioritized":
            many, add = work.load.random(4096), with_tree(buffer.add, "gpu")  # Quick everywhere.

            def write(state):
                return lax.fori_loop(0, capacity // 4096, lambda _, x: add(x, many), state)

            return jax.jit(write, donate_argnums=0)(state)
        return state.replace(
            experience=jax.tree.map(jnp.ones_like, state.experience), is_full=jnp.array(True)
        )

    return _loop(work, add, sample, full, work.load.pool(*leading))
