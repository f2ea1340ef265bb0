"""A bad call is refused with its cause, and leaves the state as it was."""

import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from tests.support.numbered import key

VIEW = jaxbuf.Slices(2, stack={("obs", "pixels"): 2})
BUFFER = jaxbuf.Buffer(16, streams=2, view=VIEW, sampler=jaxbuf.Prioritized())
EXAMPLE = {"obs": {"pixels": np.zeros(3, np.uint8)}, "action": 0, "reward": 0.0}
STEP = jax.tree.map(lambda x: np.stack([x, x]), EXAMPLE)
STEPS = jax.tree.map(lambda x: np.stack([x, x, x]), STEP)


def add(changes=(), **options):
    options = {"terminated": False} | options
    return lambda state, _: BUFFER.add(state, STEP | dict(changes), **options)


def extend(steps):
    return lambda state, _: BUFFER.extend(state, steps, terminated=False)


def sample(key=key(), size=4, **options):  # noqa: B008
    return lambda state, _: BUFFER.sample(state, key, size, **options)


def update(fields, **options):
    return lambda state, batch: BUFFER.update(state, batch.index, fields, **options)


def prioritize(priorities):
    return lambda state, batch: BUFFER.update_priorities(state, batch.index, priorities)


def pixels(value):
    return {"obs": {"pixels": value}}


CALLS = {
    "missing leaf": (add({"obs": {}}), "lacks 'obs/pixels'"),
    "extra leaf": (add({"info": np.zeros(2)}), "unexpected 'info'"),
    "list for array": (add({"reward": [0.0, 0.0]}), "'reward'.*make it an array"),
    "None for array": (add({"reward": None}), "lacks 'reward'"),
    "wrong shape": (add(pixels(np.zeros((2, 4), np.uint8))), r"'obs/pixels'.*\(2, 4\).*\(2, 3\)"),
    "no stream axis": (add({"reward": 0.0}), "'reward'.*one step per stream"),
    "would broadcast": (add({"reward": np.zeros(1)}), r"'reward'.*\(1,\)"),
    "float into int": (add({"action": np.full(2, 0.5)}), "'action' is float64.*int32.*astype"),
    "weak float into int": (add({"action": jnp.full(2, 0.5)}), "'action' is float32"),
    "int32 into uint8": (add(pixels(jnp.zeros((2, 3), np.int32))), "'obs/pixels' is int32.*uint8"),
    "int32 into float32": (add({"reward": np.full(2, 2**24 + 1, np.int32)}), "'reward' is int32"),
    "complex into float": (add({"reward": np.zeros(2, np.complex64)}), "'reward' is complex64"),
    "int64 too large": (add({"action": np.array([0, 2**31])}), "'action' holds 2147483648.*x64"),
    "key into int": (add({"action": jax.random.split(jax.random.key(0))}), "'action' is key"),
    "strings": (add({"action": np.array(["a", "b"])}), "'action' must be an array of numbers"),
    "raw bytes": (add({"action": np.zeros(2, "V4")}), "'action' must be an array of numbers"),
    "no flags": (add(terminated=None), "pass terminated="),
    "flag shape": (add(truncated=np.zeros(3, bool)), r"`truncated` has shape \(3,\)"),
    "flag values": (add(terminated=np.array([0.0, 0.99])), "`terminated` must hold bools"),
    "mask shape": (add(mask=np.ones((1, 2), bool)), "`mask` has shape"),
    "final unknown": (add(final={"next_obs": np.zeros(2)}), "`final` has the leaf 'next_obs'"),
    "final bare": (add(final=np.zeros((2, 3), np.uint8)), "`final` has a bare array"),
    "final dtype": (
        add(final=pixels(np.full((2, 3), 0.5))),
        "`final` leaf 'obs/pixels' is float64",
    ),
    "many to add": (add(STEPS), "extend takes many"),
    "one to extend": (extend(STEP), "time first"),
    "streams first": (extend(jax.tree.map(lambda x: x.swapaxes(0, 1), STEPS)), "time first"),
    "ragged": (extend(STEPS | {"reward": np.zeros((4, 2))}), "'reward'.*one T"),
    "seed for key": (sample(key=0), "jax.random.key"),
    "two keys": (sample(key=np.stack([key(), key()])), "one PRNG key"),
    "no batch": (sample(size=0), "batch_size"),
    "float batch": (sample(size=4.0), "batch_size"),
    "empty shape": (sample(size=()), "batch_size"),
    "gamma for slices": (sample(gamma=0.9), "Transitions"),
    "large gamma": (lambda s, b: BUFFER.sample_future(s, key(), b.index, gamma=2), "`gamma`"),
    "complex gamma": (lambda s, b: BUFFER.sample_future(s, key(), b.index, gamma=0.5j), "`gamma`"),
    "priority per row": (prioritize(np.ones((4, 2))), "reduce over time"),
    "complex priority": (prioritize(np.ones(4, complex)), "real numbers"),
    "batch for index": (lambda s, b: BUFFER.update_priorities(s, b, np.ones(4)), "batch.index"),
    "update unknown": (update({"value": np.ones((4, 2))}), "`fields` has the leaf 'value'"),
    "update shape": (update({"reward": np.ones(4)}), r"'reward'.*\(4, 2\)"),
    "update stacked": (update(pixels(np.ones((4, 2, 3), np.uint8))), "'obs/pixels'.*stacked"),
    "update mask": (update({"reward": np.ones((4, 2))}, mask=np.ones(3)), "`mask` has shape"),
    "truncate mask": (lambda s, _: BUFFER.truncate(s, np.ones(3, bool)), "`mask` has shape"),
    "pair for state": (lambda s, b: BUFFER.size((s, b)), "unpack"),
    "other buffer": (lambda s, _: jaxbuf.Buffer(32, streams=2).clear(s), "capacity is 16"),
}


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize("case", CALLS)
def test_a_bad_call_is_refused_and_the_state_survives(case, traced):
    call, message = CALLS[case]
    state = BUFFER.extend(BUFFER.init(EXAMPLE), STEPS, terminated=False)
    state, batch = BUFFER.sample(state, key(), 4)
    with pytest.raises((ValueError, TypeError), match=message):
        (jax.jit(call, donate_argnums=0) if traced else call)(state, batch)
    assert BUFFER.size(BUFFER.extend(state, STEPS, terminated=False)) == 12


def stored(dtype, value):
    buffer = jaxbuf.Buffer(1)
    state = buffer.add(buffer.init({"x": np.zeros((), dtype)}), {"x": value})
    return np.asarray(buffer.sample(state, key(), 1)[1].data["x"])[0]


@pytest.mark.parametrize(
    "dtype, value",
    [
        (np.float32, 3),
        (np.float32, True),
        (np.float32, np.float64(0.5)),
        (np.float32, np.int16(-300)),
        (np.float32, np.array(1.5, jnp.bfloat16)),
        (np.float32, np.array(1.5, ">f4")),
        (np.int32, np.int64(-(2**31))),
        (np.int32, np.uint16(65535)),
        (np.int32, np.array(7, ">i4")),
        (np.uint32, 2**32 - 1),
        (jnp.int4, -8),
        (np.float32, np.int64(1)),
        (np.float32, np.int64(2**40)),
        (np.int32, np.uint32(1)),
        (np.int32, 1.0),
        (bool, 1),
        (jnp.bfloat16, np.float16(1)),
    ],
)
def test_a_cast_that_keeps_the_value_is_made(dtype, value):
    result = stored(dtype, value)
    assert result.dtype == dtype and float(result) == float(value)


@pytest.mark.parametrize(
    "dtype, value",
    [
        (np.uint8, 256),
        (np.uint8, -1),
        (np.uint32, -1),
        (np.int32, 2**31),
        (np.int32, 2**63),
        (np.int32, 2**70),
        (np.int32, np.uint32(2**31)),
        (np.int32, 1.5),
        (np.int32, np.nan),
        (np.int32, 2.0**31),
        (np.uint8, np.float32(-1)),
        (np.float32, np.int64(2**24 + 1)),
        (np.float32, np.int64(2**60 + 1)),
        (np.float32, np.int64(2**63 - 1)),
        (np.float32, jnp.int32(1)),
        (jnp.int4, 8),
        (jnp.uint2, -1),
        (bool, 2),
        (np.float16, np.array(1e10, jnp.bfloat16)),
        (jnp.bfloat16, np.float16(1.001)),
        (jnp.bfloat16, np.float32(1.001)),
        (jnp.float8_e8m0fnu, np.False_),
    ],
)
def test_a_cast_that_could_change_the_value_is_refused(dtype, value):
    with pytest.raises((ValueError, TypeError), match="leaf 'x'"):
        stored(dtype, value)


def test_a_waiting_step_is_held_to_the_same_rule():
    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(8, sampler=jaxbuf.Online(None)), {"reward": 0.0})
    for reward in (0.5, np.int64(1), np.int64(2), np.int64(3)):
        replay.add({"reward": reward})
    with pytest.raises(TypeError, match="'reward' is int64"):
        replay.add({"reward": np.int64(2**24 + 1)})
    assert replay.sample(5).data["reward"].tolist() == [0.5, 1, 2, 3, 0]


def backwards(**fields):
    return collections.OrderedDict(reversed(fields.items()))


class Unkeyed(dict):
    pass


jax.tree_util.register_pytree_node(
    Unkeyed, lambda x: (list(x.values()), tuple(x)), lambda x, y: Unkeyed(zip(x, y, strict=True))
)
MAPPINGS = [
    dict,
    backwards,
    collections.UserDict,
    lambda **x: collections.defaultdict(list, x),
    lambda **x: types.MappingProxyType(x),
]


@pytest.mark.parametrize(
    "first", [dict, collections.UserDict, pytest.param(backwards, marks=pytest.mark.full)]
)
def test_mappings_match_by_key_whatever_their_class_and_order(first):
    def step(kind, n):
        n = np.asarray(n, np.int32)
        return kind(a=n, b=kind(c=n + 100, d=np.stack([n, n], -1) + 200))

    replay = jaxbuf.ReplayBuffer(
        jaxbuf.Buffer(64, view=jaxbuf.Slices(1), sampler=jaxbuf.Online(None))
    )
    count = 0
    for length, kind in enumerate([first, *MAPPINGS], 1):
        for _ in range(3):
            replay.add(step(kind, count), terminated=False, final=kind(b=kind(c=0)))
            count += 1
        replay.add(step(kind, count + np.arange(length)), terminated=False)
        count += length
    batch = replay.sample(count)
    replay.update(batch.index, collections.UserDict(a=np.asarray(batch.data["a"]) + 300))
    data = replay.read(batch.index).data
    assert type(data) is (collections.OrderedDict if first is backwards else dict)
    for values, offset in ((data["a"], 300), (data["b"]["c"], 100), (data["b"]["d"][..., 1], 200)):
        assert values[:, 0].tolist() == list(range(offset, offset + count))


def test_a_mapping_that_jax_knows_without_its_keys_is_added_once():
    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(8, sampler=jaxbuf.Online(None)), {"a": 0, "b": 0})
    for n in (1, 2):
        replay.add(Unkeyed(b=n, a=-n))
    assert replay.sample(3).data["b"].tolist() == [1, 2, 0]


def test_a_donated_state_says_so():
    state = BUFFER.init(EXAMPLE)
    BUFFER.extend(state, STEPS, terminated=False)
    with pytest.raises(RuntimeError, match="rebind"):
        BUFFER.size(state)
