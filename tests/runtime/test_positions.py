"""Positions, other views and the whole buffer: edges, refusals, shards and failures."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbuf
from jaxbuf import Steps
from jaxbuf._runtime import iterating
from tests.support.devices import assert_same, mesh_of
from tests.support.numbered import EXAMPLE, key, steps

NUMBERS = np.arange(30, dtype=np.int32)[:, None] + np.int32([100, 200, 300, 400])
STORED = NUMBERS[6:].T.reshape(-1)
WRITABLE = jaxbuf.Host(device_steps=1, writable="reward")


def filled(**options):
    view, sampler = jaxbuf.Transitions(3, gamma=0.5), jaxbuf.Prioritized(1.0, eps=0.0)
    buffer = jaxbuf.Buffer(96, streams=4, view=view, sampler=sampler, **options)
    priority = np.where(NUMBERS % 3, NUMBERS, np.nan)
    return buffer, buffer.extend(
        buffer.init(EXAMPLE), steps(NUMBERS), terminated=NUMBERS % 100 == 9, priority=priority
    )


def column(buffer, state, name):
    return np.concatenate([x.data[name] for x in buffer.iter_rows(state)])


def renumbered(steps):
    return {"reward": steps["number"].astype(np.float32)}


def test_positions_broadcast_and_those_far_out_of_range_name_nothing():
    buffer, state = filled()
    stream, position = np.array([[1], [2**32 + 1], [-(2**31)]]), np.array([0, -1, 2**32, -(2**40)])
    _, batch = buffer.read(state, buffer.index(state, stream, position))
    assert batch.data.first["number"].tolist() == [[206, 226, 0, 0], [0] * 4, [0] * 4]
    assert int(batch.mask.sum()) == 2


@pytest.mark.full
def test_one_position_no_position_and_traced_ones():
    buffer, state = filled()

    def number(stream, position):
        index = buffer.index(state, stream, position, rows=True)
        return buffer.read(state, index, view=Steps())[1].data["number"]

    assert number(3, -1).tolist() == 429
    assert number(0, []).shape == (0,)
    assert jax.jit(number)(jnp.uint8(1), jnp.uint32([2, 2**32 - 1])).tolist() == [208, 0]
    assert jax.vmap(number, (0, None))(jnp.arange(2), -2).tolist() == [128, 228]


def test_bad_arguments_are_refused_and_leave_the_state_usable():
    buffer, state = filled()
    index, step = buffer.index(state, [[0]] * 3, [0] * 4), steps(NUMBERS[0])
    for error, message, call in [
        (TypeError, "`position` must be integers", lambda: buffer.index(state, 0, 1.0)),
        (TypeError, "`stream` must be integers", lambda: buffer.index(state, True, 1)),
        (ValueError, "do not broadcast", lambda: buffer.index(state, [0, 1], [0, 1, 2])),
        (TypeError, "must be an instance", lambda: buffer.read(state, index, view=Steps)),
        (ValueError, "shorter view", lambda: buffer.read(state, index, view=jaxbuf.Slices(25))),
        (ValueError, "n= is for", lambda: buffer.read(state, index, view=Steps(), n=1)),
        (ValueError, "obs", lambda: buffer.read(state, index, view=Steps(stack={"obs": 2}))),
        (
            ValueError,
            "`priority` has shape",
            lambda: buffer.add(state, step, terminated=False, priority=[1, 2]),
        ),
        (ValueError, "stream", lambda: buffer.iter_rows(state, stream=4)),
        (ValueError, "max_rows", lambda: buffer.iter_rows(state, max_rows=0)),
        (TypeError, "must map steps", lambda: buffer.relabel(state, None)),
        (TypeError, "outside jit", lambda: jax.jit(buffer.iter_episodes)(state)),
        (TypeError, "outside jit", lambda: jax.jit(lambda: buffer.relabel(state, renumbered))()),
        (
            ValueError,
            "leading axes",
            lambda: buffer.iter_rows(jax.tree.map(lambda x: x[None], state)),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_same(column(buffer, state, "number"), STORED)


@pytest.mark.parametrize("donate", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("interrupted", [False, True])
def test_a_relabel_that_stops_halfway_leaves_a_usable_state(donate, interrupted, monkeypatch):
    monkeypatch.setattr(iterating, "_PIECE_ROWS", 40)
    (buffer, state), calls = filled(storage=WRITABLE, donate=donate), []

    def failing(steps):
        calls.append(steps)
        if len(calls) == 2 and interrupted:
            signal.raise_signal(signal.SIGINT)
        return renumbered(steps) if len(calls) < 3 else 1 / 0

    with pytest.raises(KeyboardInterrupt if interrupted else ZeroDivisionError):
        buffer.relabel(state, failing)
    assert column(buffer, state, "reward").tolist() == [*STORED[:80], *[1] * 16]
    state = buffer.relabel(state, renumbered)  # It reaches the rows that start no item yet, too.
    assert column(buffer, state, "reward").tolist() == STORED.tolist()
    with pytest.raises(ValueError, match="writable="):
        buffer.relabel(state, lambda steps: steps)
    buffer.close(state)


@pytest.mark.full
def test_relabel_without_donation_keeps_the_given_state(monkeypatch):
    monkeypatch.setattr(iterating, "_PIECE_ROWS", 40)
    buffer, state = filled(donate=False)
    after = buffer.relabel(state, renumbered)
    assert column(buffer, after, "reward").tolist() == STORED.tolist()
    assert column(buffer, state, "reward").tolist() == [1] * 96


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize(
    ("storage", "kind"),
    [
        (WRITABLE, AxisType.Auto),
        pytest.param(jaxbuf.Device(), AxisType.Explicit, marks=pytest.mark.full),
    ],
)
def test_a_sharded_buffer(storage, kind):
    buffer, state = filled(storage=storage, sharding=NamedSharding(mesh_of(kind), P("data")))
    assert buffer.num_items(state, per_stream=True).tolist() == [21] * 4

    # A step without a priority gets the highest of all shards when its item became valid.
    time = NUMBERS[:, 0] % 100
    highest = np.maximum.accumulate(np.where(NUMBERS % 3, NUMBERS, 0).max(1))
    due = np.minimum(time + 3, np.where(time <= 9, 9, 29))
    priority = np.where(NUMBERS % 3, NUMBERS, highest[due][:, None])
    state, batch = buffer.sample(state, key(), 64)
    stream, drawn = np.divmod(np.asarray(batch.data.first["number"]) - 100, 100)
    total = priority[6:27].sum(0).reshape(2, 2).sum(1)[stream // 2]
    np.testing.assert_allclose(batch.probability, priority[drawn, stream] / total / 2, rtol=1e-5)

    index = buffer.index(state, [1, 2, 3, 0], -1, rows=True)  # The second and last are misplaced.
    state, batch = buffer.read(state, index, view=Steps())
    assert batch.data["number"].tolist() == [229, 0, 429, 0]
    state = buffer.relabel(state, renumbered)
    state = buffer.update(state, index, {"reward": np.zeros(4, np.float32)}, view=Steps())
    expected = np.where(np.isin(STORED, [229, 429]), 0, STORED)
    assert column(buffer, state, "reward").tolist() == expected.tolist()
    episodes = [x.data["number"].tolist() for x in buffer.iter_episodes(state, stream=2)]
    assert episodes == [[*range(306, 310)], [*range(310, 330)]]
    buffer.close(state)
