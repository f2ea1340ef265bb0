"""Buffers so large that a copy stands out, and loops over them that are only compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxbuf
from jaxbuf import Episodes, Online, Prioritized, Slices, Steps, Transitions, Uniform

STREAMS, CAPACITY, BATCH = 4, 2**24, 8
EXAMPLE = {"obs": jnp.zeros(80), "h": jnp.zeros(2, jnp.bfloat16), "reward": 0.0}
SHARE = CAPACITY // 20
# The top level of the priority tree has at most this many entries. All larger arrays grow with the
# capacity or the device share; here the smallest, the level below, has 256 KiB.
BOUNDED = 4096

VIEWS = {
    "steps": Steps(),
    "stacked": Steps(stack={"obs": 3}),
    "slices": Slices(4, stride=2, pad=True),
    "crossing": Slices(16, stride=2, cross_episodes=True),
    "episodes": Episodes(8),
    "transitions": Transitions(3, gamma=0.9, stack={"obs": 2}),
    "windows": jaxbuf.Windows({"obs": [-1, 0], "reward": range(6)}, final=["obs"]),
}
SAMPLERS = {
    "uniform": Uniform(),
    "by_episode": Uniform("episodes"),
    "prioritized": Prioritized(),
    "epochs": jaxbuf.WithoutReplacement(),
    "online": Online(Prioritized()),
}
ADD_FIRST, SAMPLE_FIRST = "add sample prioritize update", "sample prioritize update add"


def make(view="steps", sampler="uniform", **more):
    view, sampler = VIEWS[view], SAMPLERS[sampler]
    return jaxbuf.Buffer(CAPACITY, streams=STREAMS, view=view, sampler=sampler, **more)


def offloaded(kind, directory):
    """The storage that is called "host" or "disk", or either with "packed " in front."""
    storage = jaxbuf.Host if kind.endswith("host") else functools.partial(jaxbuf.Disk, directory)
    if kind.startswith("packed"):
        return storage(device_steps=SHARE, compress="obs", writable="h")
    return storage(device_steps=SHARE, resident=["h"])


def steps(key, *leading):
    noise = jax.random.uniform(key, (*leading, STREAMS))
    values = jax.tree.map(
        lambda x: jnp.zeros(noise.shape + jnp.shape(x), jnp.result_type(x)), EXAMPLE
    )
    return values | {"reward": noise}, noise < 0.1


def apply(buffer, name, key, state, batch):
    """One operation. Those that take an index take an earlier one, which orders nothing."""
    name, _, priority = name.partition("+")
    if name in ("add", "extend"):
        step, done = steps(key, *([3] if name == "extend" else []))
        final = None if isinstance(buffer.view, Steps) else {"obs": step["obs"]}
        more = {"final": final, "priority": step["reward"] if priority else None}
        return getattr(buffer, name)(state, step, terminated=done, **more), batch
    if name in ("items", "rows"):
        stream, position = jax.random.randint(key, (2, BATCH), 0, STREAMS)
        position -= buffer.num_items(state, per_stream=True)[stream]
        index = buffer.index(state, stream, position, rows=name == "rows")
        return state, batch.replace(index=index)
    if name == "read_pairs":
        state, pairs = buffer.read(state, batch.index, view=Slices(2, stack={"obs": 2}))
        return state, batch.replace(probability=pairs.data["obs"].sum((1, 2, 3)))
    if name == "update_rows":
        fields = {"h": jnp.ones((BATCH, 2), jnp.bfloat16)}
        return buffer.update(state, batch.index, fields, view=Steps()), batch
    if name == "sample":
        return buffer.sample(state, key, BATCH)
    if name == "ahead":
        state, drawn = buffer.draw(state, key, BATCH)
        state, earlier = buffer.read(state, batch.index)
        return state, earlier.replace(index=drawn.index)
    if name == "future":
        state, goals = buffer.sample_future(state, key, batch.index)
        return state, batch.replace(probability=goals.data["reward"])
    if name == "subgoals":
        remaining = buffer.remaining(state, batch.index)
        moved = buffer.shift(state, batch.index, jnp.stack([remaining // 2, -remaining]))
        state, goals = buffer.read(state, moved, view=Steps(), leaves=["obs"])
        return state, batch.replace(probability=goals.data["obs"].sum((0, 2)))
    if name == "prioritize":
        return buffer.update_priorities(state, batch.index, jax.random.uniform(key, BATCH)), batch
    if name == "update":
        fields = {"h": jnp.ones((*batch.mask.shape, 2), jnp.bfloat16)}
        return buffer.update(state, batch.index, fields), batch
    return getattr(buffer, name)(state), batch


def large_arrays(state):
    """From the smallest to the largest."""
    return sorted((x for x in jax.tree.leaves(state) if x.size > BOUNDED), key=bytes_of)


def bytes_of(array):
    return array.size * array.dtype.itemsize


def smallest_copy(buffer):
    return bytes_of(large_arrays(jax.eval_shape(buffer.init, EXAMPLE))[0])


def loop(buffer, *order, copied=None):
    """A scan whose body is `order`, the shapes of its carry, and its keys.

    A name that ends in ? is under `lax.cond`, and one with +priority gives priorities.
    `copied` numbers one of the `large_arrays`, which the body is then forced to copy.
    """

    def body(carry, key):
        before = large_arrays(carry[0])
        for number, name in enumerate(order):
            step = functools.partial(
                apply, buffer, name.rstrip("?"), jax.random.fold_in(key, number)
            )
            if name.endswith("?"):
                carry = jax.lax.cond(jax.random.bernoulli(key), step, lambda *x: x, *carry)
            else:
                carry = step(*carry)
        if copied is not None:  # A read of the old array that has to wait for the new one.
            old, new = before[copied], large_arrays(carry[0])[copied]
            found = old[new[jax.random.randint(key, (), 0, 9)].sum().astype(np.int32)].sum()
            carry = carry[0], carry[1].replace(probability=jnp.full(BATCH, found, np.float32))
        return carry, None

    keys = jax.random.split(jax.random.key(0), 3)
    carry = jax.eval_shape(lambda: buffer.sample(buffer.init(EXAMPLE), keys[0], BATCH))
    return lambda carry, keys: jax.lax.scan(body, carry, keys)[0], carry, keys
