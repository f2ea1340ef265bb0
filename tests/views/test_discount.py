"""Known answers for `Transitions(discount=)`, and for `n=` on `sample` and `read`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf

KEY = jax.random.key(0)
# One episode of five steps, and its closing row, whose obs is 5. Gamma is 0.5.
REWARD = np.array([1, 2, 4, 8, 16], np.float32)
DISCOUNT = np.array([1, 0, 1, 0.5, 1], np.float32)
LAST = np.arange(5) == 4
# By n: each start's reward and discount, if the episode was truncated.
PLAIN = {
    1: ([1, 2, 4, 8, 16], [0.5] * 5),
    2: ([2, 4, 8, 16, 16], [0.25] * 4 + [0.5]),
    3: ([3, 6, 12, 16, 16], [0.125] * 3 + [0.25, 0.5]),
}
DISCOUNTED = {
    1: ([1, 2, 4, 8, 16], [0.5, 0, 0.5, 0.25, 0.5]),
    2: ([2, 2, 8, 12, 16], [0, 0, 0.125, 0.125, 0.5]),
    3: ([2, 2, 10, 12, 16], [0, 0, 0.0625, 0.125, 0.5]),
}


def make(n=3, storage=None, **options):
    view = jaxbuf.Transitions(n, gamma=0.5, **options)
    return jaxbuf.Buffer(64, view=view, storage=storage or jaxbuf.Device())


def filled(buffer, ending="truncated", **leaves):
    steps = {"obs": np.arange(5), "reward": REWARD, "d": DISCOUNT} | leaves
    state = buffer.init(jax.tree.map(lambda x: x[0], steps))
    return buffer.extend(state, steps, final={"obs": np.arange(1, 6)}, **{ending: LAST})


def by_start(batch):
    """One item for each of the episode's five starts, in order."""
    obs = np.asarray(batch.data.first["obs"]).reshape(len(batch.mask), -1)[:, -1]
    starts, rows = np.unique(obs, return_index=True)
    assert batch.mask.all() and starts[:5].tolist() == [0, 1, 2, 3, 4]
    return jax.tree.map(lambda x: np.asarray(x)[rows[:5]], batch)


def sampled(buffer, state, **options):
    return by_start(buffer.sample(state, KEY, 128, **options)[1])


def answers(batch):
    return batch.data.reward.tolist(), batch.data.discount.tolist()


@pytest.mark.parametrize("n", [1, 2, 3])
def test_a_discount_multiplies_gamma_at_its_step(n):
    buffer = make(n, discount="d")
    batch = sampled(buffer, filled(buffer))
    assert answers(batch) == DISCOUNTED[n]
    assert batch.data.next["obs"].tolist() == [min(t + n, 5) for t in range(5)]
    assert not batch.terminated.any()


@pytest.mark.parametrize(
    ("discount", "leaves"),
    [
        (("info", "d"), {"info": {"d": DISCOUNT}, "d": np.ones(5)}),
        (lambda step: 1 - step["risk"], {"risk": 1 - DISCOUNT, "d": np.ones(5)}),
        ("d", {"d": DISCOUNT.astype(jnp.bfloat16)}),
    ],
    ids=["nested", "function", "bfloat16"],
)
def test_ways_to_give_a_discount(discount, leaves):
    buffer = make(discount=discount)
    assert answers(sampled(buffer, filled(buffer, **leaves))) == DISCOUNTED[3]


def test_a_lost_life_cuts_the_return_but_not_the_stack():
    buffer = make(2, discount="d", stack={"obs": 3})
    batch = sampled(buffer, filled(buffer, d=np.arange(5) != 1))
    assert answers(batch) == ([2, 2, 8, 16, 16], [0, 0, 0.25, 0.25, 0.5])
    assert batch.data.first["obs"][3].tolist() == [1, 2, 3]


def test_gamma_can_be_replaced_beside_a_discount():
    buffer = make(discount="d")
    batch = sampled(buffer, filled(buffer), gamma=1.0)
    assert answers(batch) == ([3, 2, 20, 16, 16], [0, 0, 0.5, 0.5, 1])


def test_each_agent_can_have_a_discount():
    buffer = make(discount="d")
    leaves = {"reward": np.stack([REWARD] * 2, 1), "d": np.stack([DISCOUNT, np.ones(5)], 1)}
    data = sampled(buffer, filled(buffer, **leaves)).data
    assert data.reward.T.tolist() == [DISCOUNTED[3][0], PLAIN[3][0]]
    assert data.discount.T.tolist() == [DISCOUNTED[3][1], PLAIN[3][1]]


def test_agents_can_share_a_discount():
    buffer = make(discount="d")
    reward = {"team": np.stack([REWARD] * 3, 1), "alone": REWARD}
    data = sampled(buffer, filled(buffer, reward=reward)).data
    assert data.reward["team"].T.tolist() == [data.reward["alone"].tolist()] * 3
    assert (data.reward["alone"].tolist(), data.discount.tolist()) == DISCOUNTED[3]


def test_a_discount_is_read_from_chunks():
    buffer = make(discount="d", storage=jaxbuf.Host(device_steps=8, compress=True))
    later = {"obs": np.full(20, 9), "reward": np.ones(20), "d": np.ones(20)}
    state = buffer.extend(filled(buffer), later, terminated=np.zeros(20, bool))
    assert buffer.stats(state)["host_rows"] > 6
    state, batch = buffer.sample(state, KEY, 512, n=2)
    assert answers(by_start(batch)) == DISCOUNTED[2]
    buffer.close(state)


@pytest.mark.parametrize(
    ("reward", "discount"),
    [
        (0.0, np.ones(2)),
        (np.ones(3), np.ones(2)),
        (np.ones((3, 2)), np.ones(2)),
        ({"a": np.ones(2), "b": 0.0}, np.ones(2)),
        ({"a": 0.0, "b": 0.0}, {"a": 1.0, "c": 1.0}),
        ({"a": 0.0, "b": 0.0}, {"a": 1.0, "b": np.ones(2)}),
        (0.0, {"a": 1.0}),
    ],
    ids=[
        "wider",
        "other-length",
        "last-axis",
        "one-reward-differs",
        "other-keys",
        "tree-wider",
        "tree",
    ],
)
def test_a_discount_of_a_wrong_shape_is_refused(reward, discount):
    with pytest.raises(ValueError, match="discount must give one number"):
        make(discount="d").init({"reward": reward, "d": discount})


def test_a_discount_must_name_a_leaf():
    with pytest.raises(ValueError, match=r"discount.*alive"):
        make(discount="alive").init({"reward": 0.0})
    with pytest.raises(TypeError, match="discount"):
        make(discount=0.99)  # Meant as gamma.


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
@pytest.mark.parametrize(("discount", "known"), [(None, PLAIN), ("d", DISCOUNTED)])
def test_a_traced_n_compiles_once(discount, known, ending):
    buffer, traces = make(discount=discount), []
    state = filled(buffer, ending)

    @jax.jit
    def sample(state, n):
        traces.append(n)
        return buffer.sample(state, KEY, 128, n=n)[1]

    for n, (reward, discounts) in known.items():
        batch, ends = by_start(sample(state, n)), np.arange(5) + n >= 5
        discounts = np.where(ends & (ending == "terminated"), 0, discounts).tolist()
        assert answers(batch) == (reward, discounts)
        assert batch.data.steps.tolist() == [min(n, 5 - t) for t in range(5)]
        assert batch.data.next["obs"].tolist() == [min(t + n, 5) for t in range(5)]
        assert getattr(batch, ending).tolist() == ends.tolist()
    assert len(traces) == 1


def test_another_python_n_compiles_nothing(caplog):
    buffer = make()
    state, _ = buffer.sample(filled(buffer), KEY, 7, n=3)
    with jax.log_compiles():
        state, _ = buffer.sample(state, KEY, 7, n=2)
        assert "Compiling" not in caplog.text
        buffer.sample(state, KEY, 11, n=2)  # Another size does, so the log would show it.
        assert "Compiling" in caplog.text


def test_one_draw_is_read_with_each_n():
    buffer = make(discount="d")
    state, drawn = buffer.draw(filled(buffer), KEY, 128)
    for n, known in DISCOUNTED.items():
        for items in (drawn, drawn.index):
            state, batch = buffer.read(state, items, n=n)
            assert answers(by_start(batch)) == known


def test_replay_buffer_takes_n():
    buffer = make(discount="d")
    with jaxbuf.ReplayBuffer(buffer, batch_size=128) as replay:
        replay.state = filled(buffer)
        for n, known in DISCOUNTED.items():
            assert answers(by_start(replay.sample(n=n))) == known
            assert answers(by_start(replay.read(replay.draw(), n=jnp.int32(n)))) == known
        with pytest.raises(ValueError, match="can only lower"):
            replay.sample(n=4)


def test_n_leaves_the_starts_as_they_are():
    buffer, steps = make(), {"obs": np.arange(5), "reward": REWARD}
    state = buffer.init({"obs": 0, "reward": 0.0})
    state = buffer.extend(state, steps, terminated=np.zeros(5, bool))
    assert set(buffer.sample(state, KEY, 128, n=1)[1].data.first["obs"].tolist()) == {0, 1}


@pytest.mark.parametrize(("n", "nearest"), [(-1, 1), (0, 1), (4, 3)])
def test_n_out_of_range_is_refused_or_as_an_array_clipped(n, nearest):
    buffer = make()
    state = filled(buffer)
    with pytest.raises(ValueError, match="can only lower"):
        buffer.sample(state, KEY, 128, n=n)
    assert answers(sampled(buffer, state, n=jnp.int32(n))) == PLAIN[nearest]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("n", [2.0, True, [1, 2]])
def test_n_must_be_one_integer(n, convert):
    buffer = make()
    with pytest.raises(TypeError, match="integer"):
        buffer.sample(filled(buffer), KEY, 2, n=convert(n))


@pytest.mark.parametrize("view", [jaxbuf.Steps(), jaxbuf.Slices(2), jaxbuf.Episodes(4)])
def test_n_is_for_transitions(view):
    buffer = jaxbuf.Buffer(64, view=view)
    state, drawn = buffer.draw(buffer.init({"reward": 0.0}), KEY, 2)
    with pytest.raises(ValueError, match="n= is for view=Transitions"):
        buffer.sample(state, KEY, 2, n=1)
    with pytest.raises(ValueError, match="n= is for view=Transitions"):
        buffer.read(state, drawn, n=1)


def computed(step):
    return step["d"]


NAMED = {None: "absent", "d": "the leaf 'd'", "obs": "the leaf 'obs'", computed: "a function"}


@pytest.mark.parametrize("saved", [None, "d", computed])
def test_restore_needs_the_same_discount(saved, tmp_path):
    buffer = make(discount=saved)
    jaxbuf.save(tmp_path / "saved", buffer, filled(buffer))
    for other in NAMED.keys() - {saved}:
        message = f"discount is {NAMED[saved]} in the checkpoint, but {NAMED[other]} here"
        with pytest.raises(ValueError, match=message):
            jaxbuf.restore(tmp_path / "saved", make(discount=other))
    state = jaxbuf.restore(tmp_path / "saved", buffer)
    assert answers(sampled(buffer, state)) == (DISCOUNTED if saved else PLAIN)[3]
