"""Steps as other libraries give them: columns, PyTorch's tensors and Python lists."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from jaxbuf._stateful.live import LiveState
from tests.step.tensor import Tensor
from tests.support.numbered import key
from tests.support.transfers import guarded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BUFFER = jaxbuf.Buffer(32, streams=2, view=jaxbuf.Slices(1), sampler=jaxbuf.Prioritized())
EXAMPLE = {"obs": np.float32(0)}
TIME = np.arange(8).reshape(4, 2)
OBS = TIME.astype(np.float32)
PER_STREAM = {
    "terminated": TIME % 3 == 0,
    "truncated": (TIME == 4).astype(np.float32),
    "mask": TIME != 5,
    "priority": OBS + 1,
}


def arguments(convert, column, at=slice(None)):
    """Returns the steps at some times, and the other arguments of `add` or `extend`."""
    options = {name: x[at][..., None] if column else x[at] for name, x in PER_STREAM.items()}
    options["final"] = {"obs": OBS[at] + 100}
    return jax.tree.map(convert, ({"obs": OBS[at]}, options))


def contents(state):
    rows = [(x.data, x.terminated, x.truncated, x.final) for x in BUFFER.iter_rows(state)]
    batch = BUFFER.sample(state, np.zeros(2, np.uint32), 16)[1]
    return jax.tree.map(np.ndarray.tolist, jax.device_get((rows, batch.data, batch.probability)))


@pytest.fixture(scope="module")
def expected():
    steps, options = arguments(np.asarray, column=False)
    return contents(BUFFER.extend(BUFFER.init(EXAMPLE), steps, **options))


@pytest.mark.parametrize("method", ["add", "extend"])
@pytest.mark.parametrize(
    ("convert", "column"),
    [(np.asarray, True), (jax.device_put, True), (Tensor, True), (Tensor, False)],
    ids=["numpy-columns", "jax-columns", "tensor-columns", "tensors"],
)
def test_columns_and_tensors_mean_what_arrays_do(convert, column, method, expected):
    times = range(4) if method == "add" else [slice(None)]
    calls = [arguments(convert, column, at) for at in times]
    with guarded():
        state = BUFFER.init({"obs": convert(np.float32(0))})
        replay = jaxbuf.ReplayBuffer(BUFFER)
        for steps, options in calls:
            state = getattr(BUFFER, method)(state, steps, **options)
            getattr(replay, method)(steps, **options)
        assert contents(state) == contents(replay.state) == expected


@pytest.mark.parametrize("convert", [np.asarray, Tensor])
@pytest.mark.parametrize("by_stream", [False, True])
def test_columns_and_tensors_wait_on_the_host(convert, by_stream, expected, monkeypatch):
    replay = jaxbuf.ReplayBuffer(BUFFER, EXAMPLE)
    for at in np.ndindex(TIME.shape if by_stream else TIME.shape[:1]):
        step, options = arguments(convert, True, (*at, ...))
        replay.add(step, stream=at[1] if by_stream else None, **options)
        monkeypatch.setattr(LiveState, "add", None)  # Only the first call may take the slow way.
    assert contents(replay.state) == expected


def test_a_paced_buffer_takes_a_column_as_its_mask():
    replay = jaxbuf.ReplayBuffer(BUFFER, samples_per_insert=1, batch_size=64)
    for convert in (np.asarray, jnp.asarray, Tensor):
        replay.add({"obs": OBS[0]}, terminated=False, mask=convert([[True], [False]]))
    assert replay.size(per_stream=True).tolist() == [3, 0]


def test_tensors_with_gradients_are_padded():
    replay = jaxbuf.ReplayBuffer(BUFFER)
    for length in (1, 4, 3):  # The third length is padded.
        replay.extend({"obs": Tensor(OBS[:length], requires_grad=True)}, terminated=False)
    assert replay.size() == 16


def test_a_waiting_column_is_still_checked():
    replay = jaxbuf.ReplayBuffer(BUFFER, EXAMPLE)
    replay.add({"obs": OBS[0]}, terminated=np.zeros((2, 1)))
    with pytest.raises(ValueError, match="`terminated` must hold bools"):
        replay.add({"obs": OBS[0]}, terminated=np.array([[0.0], [0.5]]))
    assert replay.size() == 2


def test_columns_and_tensors_are_written_back():
    state = BUFFER.extend(BUFFER.init(EXAMPLE), {"obs": OBS}, terminated=False)
    index = BUFFER.index(state, 0, [0, 1])
    first = Tensor([[True], [False]])
    state = BUFFER.update(state, index, {"obs": Tensor([[50.0], [60.0]])}, mask=first)
    state = BUFFER.update_priorities(state, index, Tensor([[7.0], [9.0]], requires_grad=True))
    state = BUFFER.truncate(state, first)
    truncated, running = BUFFER.iter_rows(state)
    assert truncated.data["obs"].tolist() == [50, 2, 4, 6]
    assert truncated.truncated[-1] and not running.truncated.any()
    assert BUFFER.stats(state)["max_priority"] == 9


def test_a_tensor_may_have_a_gradient_or_be_bfloat16_and_is_copied():
    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(4))
    values = np.zeros(2, np.float32)
    for number in range(3):
        values[:] = number
        replay.add({"a": Tensor(values, requires_grad=True), "b": Tensor(jnp.bfloat16(number))})
    (rows,) = replay.iter_rows()
    assert rows.data["a"][:, 0].tolist() == rows.data["b"].tolist() == [0, 1, 2]
    assert rows.data["b"].dtype == jnp.bfloat16


def test_a_tensor_on_a_card_is_refused():
    with pytest.raises(TypeError, match=r"tensor\.cpu\(\)"):
        jaxbuf.ReplayBuffer(BUFFER).add({"obs": Tensor(OBS[0], device="cuda")}, terminated=False)


@pytest.mark.parametrize("obs", [[1.0, 2.0], [[1, 2], [3, 4]], list(np.ones(2))])
def test_a_list_of_numbers_warns_once_and_stays_a_list(obs):
    buffer = jaxbuf.Buffer(4)
    with pytest.warns(UserWarning, match=r"list of numbers at 'obs'.*np\.asarray") as caught:
        buffer.init({"obs": obs})
        replay = jaxbuf.ReplayBuffer(buffer)
        replay.add({"obs": obs})
        replay.add({"obs": obs})
    assert [x.filename for x in caught] == [__file__] * 2  # One for each kind of buffer.
    (rows,) = pickle.loads(pickle.dumps(replay)).iter_rows()
    assert jax.tree.structure(rows.data["obs"]) == jax.tree.structure(obs)


def test_tuples_and_lists_of_arrays_do_not_warn():
    jaxbuf.Buffer(4).memory({"hand": (14, 2, False), "agents": [np.zeros(2)] * 2, "none": []})


def transitions(**options):
    return jaxbuf.Buffer(8, streams=2, view=jaxbuf.Transitions(gamma=0.5, **options))


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: {"agent": x}], ids=["array", "dict"])
def test_a_column_of_rewards_warns_once_and_keeps_its_shape(nest):
    replay = jaxbuf.ReplayBuffer(transitions())
    with pytest.warns(UserWarning, match=r"\[B, 1\] while.*\[B\].*squeeze") as caught:
        for _ in range(3):
            replay.add({"reward": nest(np.ones((2, 1)))}, terminated=np.ones((2, 1), bool))
        data = replay.sample(4).data
    assert [x.filename for x in caught] == [__file__]
    assert (jax.tree.leaves(data.reward)[0].shape, data.discount.shape) == ((4, 1), (4,))


def test_a_column_of_rewards_warns_when_another_view_reads_it():
    buffer = jaxbuf.Buffer(8)
    state = buffer.init({"reward": np.ones(1)})
    with pytest.warns(UserWarning, match=r"reward has shape \(1,\)"):
        buffer.read(state, buffer.index(state, 0, [0]), view=jaxbuf.Transitions(gamma=0.5))


def test_a_column_of_rewards_for_each_agent_warns():
    with pytest.warns(UserWarning, match=r"reward has shape \(3, 1\)"):
        transitions().init({"reward": np.ones((3, 1))})


def test_rewards_that_cannot_mislead_do_not_warn():
    transitions().init({"reward": np.ones(3)})
    transitions(discount="d").init({"reward": np.ones(1), "d": np.ones(1)})
    cured = transitions(reward=lambda step: step["reward"].squeeze())
    assert cured.sample(cured.init({"reward": np.ones(1)}), key(), 4)[1].data.reward.shape == (4,)


def test_each_reward_of_a_dict_has_its_own_discount():
    buffer = jaxbuf.Buffer(8, view=jaxbuf.Transitions(2, gamma=0.5, discount="alive"))
    ones = np.ones(3, np.float32)
    steps = {
        "reward": {"a": ones, "team": {"b": 2 * ones, "c": np.stack([ones, 4 * ones], 1)}},
        "alive": {"a": np.array([False, True, True]), "team": ones / 2},
    }
    replay = jaxbuf.ReplayBuffer(buffer)
    replay.extend(steps, terminated=np.arange(3) == 2)
    data = jax.tree.map(lambda x: x.tolist(), replay.read(replay.index(0, [0, 1])).data)
    assert data.reward == {"a": [1, 1.5], "team": {"b": [2.5, 2.5], "c": [[1.25, 5]] * 2}}
    assert data.discount == {"a": [0, 0], "team": [0.0625, 0]}
