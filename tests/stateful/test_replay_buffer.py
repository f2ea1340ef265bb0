"""`ReplayBuffer` against `Buffer`, which is its specification."""

import collections
import inspect
import itertools
import json
import pathlib
import pickle
import platform
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from jaxbuf import Buffer, ReplayBuffer
from jaxbuf.__main__ import main

EXAMPLE = {"obs": np.zeros(2, np.float32), "n": np.int32(0)}
PLAIN = Buffer(1000)
FIFO = Buffer(2000, sampler=jaxbuf.Online(None))
EPOCHS = Buffer(1000, sampler=jaxbuf.WithoutReplacement())
PAIRS = Buffer(16, streams=2, view=jaxbuf.Transitions(gamma=0.5, reward="obs"))
Step = collections.namedtuple("Step", "obs n")


def step(n):
    return {"obs": np.full(2, n, np.float64), "n": n}


def steps(numbers):
    numbers = np.asarray(numbers)
    return {"obs": np.stack([numbers, numbers], -1).astype(np.float32), "n": numbers}


def filled(buffer, count, **options):
    replay = ReplayBuffer(buffer, EXAMPLE, **options)
    for n in range(count):
        replay.add(step(n))
    return replay


def numbers(batch):
    return np.asarray(batch.data["n"])[np.asarray(batch.mask)].tolist()


def drain(replay):
    found = []
    while replay.can_sample():
        found += numbers(replay.sample(64))
    return found


@pytest.fixture
def compiles():
    """The list of the programs compiled since the fixture was made."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def test_has_rllibs_interface():
    def parameters(name):
        return list(inspect.signature(getattr(ReplayBuffer, name)).parameters)[1:2]

    expected = {"__len__": [], "add": ["batch"], "sample": ["num_items"], "get_state": []}
    expected |= {"set_state": ["state"], "get_host": []}
    assert {name: parameters(name) for name in expected} == expected
    assert ReplayBuffer(PLAIN).get_host() == platform.node()


def test_has_every_method_of_buffer():
    methods = {name for name in vars(Buffer) if name[0] != "_" and callable(getattr(Buffer, name))}
    assert methods - set(dir(ReplayBuffer)) == {"init"}


def test_steps_keep_their_order_however_they_come():
    replay, count = ReplayBuffer(FIFO), itertools.count()
    for run in (1, 2, 255, 256, 257, 1):
        for _ in range(run):
            replay.add(step(next(count)))
        replay.add(jax.tree.map(jnp.asarray, step(next(count))))
        replay.add(step(-1), mask=False)
        replay.add(step(next(count)), mask=1)
        replay.add(steps([next(count), next(count)]))
    total = next(count)
    assert len(replay) == replay.size() == total
    assert drain(replay) == list(range(total))
    assert len(replay) == 0


def test_a_reused_array_does_not_change_what_was_added():
    replay, reused = ReplayBuffer(FIFO, EXAMPLE), step(0)
    for n in range(5):
        reused["obs"][:] = n
        replay.add(reused)
    reused["obs"][:] = -1
    assert replay.sample(64).data["obs"][:5, 0].tolist() == [0, 1, 2, 3, 4]


def test_equals_buffer_with_streams_flags_finals_and_masks():
    rng, replay, state = np.random.default_rng(0), ReplayBuffer(PAIRS), PAIRS.init(EXAMPLE)
    for t in range(300):
        terminated, truncated, skipped = rng.random((3, 2)) < 0.2
        given = steps([2 * t, 2 * t + 1])
        options = {"terminated": terminated, "truncated": truncated.astype(np.float32)}
        options |= {"final": {"obs": -given["obs"]}, "mask": ~skipped}
        replay.add(given, **options)
        state = PAIRS.add(state, given, **options)
        if rng.random() < 0.15:
            key = jax.random.key(t)
            ours, theirs = (PAIRS.sample(x, key, 64)[1] for x in (replay.state, state))
            chex.assert_trees_all_equal(ours, theirs)
            assert len(replay) == PAIRS.num_items(state)


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({"obs": np.zeros(2)}, {}),
        (step(1) | {"more": 1}, {}),
        (step(1) | {"obs": np.zeros(3)}, {}),
        (step(1) | {"obs": np.zeros(1)}, {}),
        (step(1) | {"obs": 1.0}, {}),
        (step(1) | {"obs": [1.0, 2.0]}, {}),
        (step(1) | {"n": np.arange(2)}, {}),
        (step(1) | {"n": 1.5}, {}),
        (step(1) | {"n": "1"}, {}),
        (step(1) | {"n": 2**31}, {}),
        (step(1) | {"n": np.int64(2**32 + 1)}, {}),
        (step(1) | {"n": np.array(2**32 + 1)}, {}),
        (step(1), {"mask": 2}),
        (step(1), {"mask": np.ones(2, bool)}),
        (step(1), {"final": {"obs": np.zeros(2)}}),
    ],
)
def test_a_bad_step_raises_buffers_error_at_the_call(given, options):
    with pytest.raises((TypeError, ValueError)) as expected:
        FIFO.add(FIFO.init(EXAMPLE), given, **options)
    replay = ReplayBuffer(FIFO, EXAMPLE)
    for n in (0, np.int64(1), np.array(2)):
        replay.add(step(n))
    replay.add(step(3), mask=1)
    replay.add(step(4))
    with pytest.raises(expected.type) as raised:
        replay.add(given, **options)
    assert str(raised.value) == str(expected.value)
    replay.add(step(5))
    assert drain(replay) == [0, 1, 2, 3, 4, 5]


def test_an_integer_array_that_does_not_fit_is_refused():
    replay = ReplayBuffer(PAIRS, EXAMPLE)
    for _ in range(2):
        replay.add(steps([0, 1]), terminated=False)
    with pytest.raises(ValueError, match="does not fit"):
        replay.add(steps([0, 2**32]), terminated=False)
    assert replay.size() == 4


def test_small_steps_are_written_together(monkeypatch):
    replay, calls = filled(PLAIN, 1), []
    write = replay._live._writes.write
    monkeypatch.setattr(replay._live._writes, "write", lambda *x: calls.append(1) or write(*x))
    for n in range(900):
        replay.add(step(n))
    assert len(replay) == 901
    assert 1 <= len(calls) <= 9


def test_large_steps_do_not_wait():
    replay = ReplayBuffer(Buffer(4))
    for n in range(3):
        replay.add(np.full(1 << 18, n, np.uint8))
    assert replay._live.stage.count == 0
    assert replay.size() == 3


def test_a_loop_stops_compiling(compiles):
    replay = ReplayBuffer(Buffer(999), EXAMPLE)

    def run(counts, lengths):
        for count in counts:
            for n in range(count):
                replay.add(step(n))
            replay.sample(8)
        for length in lengths:
            replay.extend(steps(range(length)))

    run([1, 1, 3], [3, 4, 9])
    assert compiles
    compiles.clear()
    run([2, 1, 7, 300], range(9, 17))
    assert not compiles


def test_padded_extends_add_only_their_own_steps():
    replay, count = ReplayBuffer(FIFO), itertools.count()
    for length in (2, 2, 3, 5, 0, 8, 1):
        replay.extend(steps(np.fromiter(itertools.islice(count, length), int)))
    replay.extend(steps([-1, next(count), -1, -1]), mask=[0, 1, 0, 0])
    with pytest.raises(ValueError, match=r"has shape \(4, 2\), but \(5, 2\)"):
        replay.extend({"obs": np.zeros((4, 2)), "n": np.arange(5)})
    assert drain(replay) == list(range(22))


def test_a_refused_first_step_fixes_no_structure():
    replay = ReplayBuffer(PAIRS)
    with pytest.raises(ValueError, match=r"add takes \[2, ...\]"):
        replay.add(step(0), terminated=False)
    with pytest.raises(ValueError, match="where episodes end"):
        replay.add({"obs": np.zeros((2, 7))})
    replay.add(steps([0, 1]), terminated=False)
    assert replay.size() == 2


def test_sampling_without_items_is_an_error():
    for replay in (ReplayBuffer(PLAIN), filled(PLAIN, 0)):
        assert (len(replay), replay.size(), replay.can_sample()) == (0, 0, False)
        with pytest.raises(ValueError, match="no item to sample"):
            replay.sample(8)
    replay = filled(PLAIN, 50)
    replay.sample(8)
    replay.clear()
    with pytest.raises(ValueError, match="no item to sample"):
        replay.sample(8)
    replay = filled(FIFO, 65)
    assert len(numbers(replay.sample(64)) + numbers(replay.sample(64))) == 65
    with pytest.raises(ValueError, match="no item to sample"):
        replay.sample(64)


def test_items_that_expire_are_noticed():
    replay = ReplayBuffer(PAIRS, EXAMPLE)
    for _ in range(8):
        replay.add(steps([0, 1]), terminated=False)
    assert replay.can_sample(14)
    # A truncated step without a final observation starts no transition.
    for _ in range(8):
        assert replay.sample(4).mask.all()
        replay.add(steps([0, 1]), truncated=True)
    replay.add(steps([0, 1]), truncated=True)
    with pytest.raises(ValueError, match="holds 16 rows"):
        replay.sample(4)


def test_the_steady_state_does_not_ask_for_the_count(monkeypatch):
    replay = filled(PLAIN, 200)
    replay.sample(8)
    monkeypatch.setattr(Buffer, "num_items", None)
    for n in range(100):
        replay.add(step(n))
        assert replay.can_sample(50) and replay.sample(8).mask.all()


def test_sampling_leaves_the_ring_where_it_is():
    def largest(replay):
        return max(jax.tree.leaves(replay.state), key=lambda x: x.nbytes)

    replay = filled(PLAIN, 10)
    ring = largest(replay)
    replay.sample(8)
    assert largest(replay) is ring and not ring.is_deleted()


def test_seeds_decide_the_batches_and_calls_are_independent():
    def draws(seed, calls=3):
        replay = filled(PLAIN, 4, seed=seed, batch_size=8)
        return np.array([numbers(batch) for batch in itertools.islice(replay, calls)])

    assert (draws(0) == draws(0)).all() and (draws(0) != draws(1)).any()
    many = draws(0, 2001)
    for earlier, later in ((many[:-1], many[1:]), (many[:-1, 1:], many[1:, :-1])):
        pairs = np.bincount((4 * earlier + later).ravel(), minlength=16)
        assert ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum() < 45  # Chi-square, 15 dof.


def test_transform_is_compiled_into_sample():
    traces = []

    def transform(data):
        traces.append(data)
        return data["obs"] * 2

    plain, replay = filled(PLAIN, 9), filled(PLAIN, 9, transform=transform)
    for _ in range(3):
        np.testing.assert_array_equal(replay.sample(8).data, 2 * plain.sample(8).data["obs"])
    assert len(traces) == 1


def test_iterating_without_replacement_is_one_epoch():
    replay = filled(EPOCHS, 20, batch_size=8)
    epochs = [[numbers(batch) for batch in replay] for _ in range(2)]
    for epoch in epochs:
        assert list(map(len, epoch)) == [8, 8, 4]
        assert sorted(itertools.chain(*epoch)) == list(range(20))
    assert epochs[0] != epochs[1]


def test_updates_goals_and_truncation():
    view = jaxbuf.Transitions(gamma=0.5, reward="obs")
    replay = ReplayBuffer(Buffer(8, view=view, sampler=jaxbuf.Prioritized(1.0)), EXAMPLE)
    for n in range(3):
        replay.add(step(n), terminated=False)
        assert replay.size() == n + 1
    batch = replay.sample(8, gamma=0.25)
    assert set(batch.data.discount.tolist()) == {0.25}
    assert (replay.sample_future(batch.index).data["n"] > batch.data.first["n"]).all()
    replay.update_priorities(batch.index, np.where(batch.data.first["n"] == 1, 9.0, 0.0))
    replay.update(batch.index, {"n": batch.data.first["n"] + 10})
    assert replay.sample(8, gamma=0.25).data.first["n"].tolist() == [11] * 8
    assert replay.stats()["max_priority"] == pytest.approx(9.0)
    replay.truncate()
    replay.add(step(3), terminated=False)
    assert (len(replay), replay.size()) == (2, 4)
    assert replay.memory() == replay.buffer.memory(EXAMPLE)


def test_an_actor_adds_while_a_learner_samples():
    replay, found = filled(FIFO, 1), []
    actor = threading.Thread(target=lambda: [replay.add(step(n)) for n in range(1, 1900)])
    actor.start()
    while actor.is_alive():
        found += drain(replay)
    assert found + drain(replay) == list(range(1900))


def test_refuses_to_run_inside_jit():
    replay = filled(PLAIN, 3)
    len(replay)
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(lambda: replay.sample(8))()
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(replay.add)(step(7))
    assert set(numbers(replay.sample(8))) <= {0, 1, 2} and len(replay) == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ReplayBuffer(1000), TypeError, "must be a jaxbuf.Buffer"),
        (lambda: ReplayBuffer(PLAIN, PLAIN.init(EXAMPLE)), TypeError, "not a state"),
        (lambda: ReplayBuffer(PLAIN, batch_size=0), ValueError, "batch_size must be"),
        (lambda: ReplayBuffer(PLAIN, seed=0.5), TypeError, "seed must be"),
        (lambda: ReplayBuffer(PLAIN, transform="x"), TypeError, "must be a function"),
        (lambda: ReplayBuffer(PLAIN).stats(), ValueError, "does not know what a step is"),
        (lambda: filled(PLAIN, 1).sample(), ValueError, "No batch size"),
        (lambda: filled(PLAIN, 1).sample(8.0), TypeError, "num_items must be"),
        (lambda: filled(PLAIN, 1).sample(8, gamma=0.5), ValueError, "is for view=Transitions"),
        (lambda: ReplayBuffer(PLAIN).set_state({}), TypeError, "must come from get_state"),
        (lambda: filled(FIFO, 0).set_state(filled(PLAIN, 1).get_state()), ValueError, "capacity"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("storage", ["device", "host", "disk"])
def test_a_snapshot_is_picklable_and_does_not_change(storage, tmp_path):
    storage = {
        "device": jaxbuf.Device(),
        "host": jaxbuf.Host(device_steps=256),
        "disk": jaxbuf.Disk(tmp_path, device_steps=256),
    }[storage]
    replay = filled(Buffer(1000, sampler=EPOCHS.sampler, storage=storage), 700, seed=3)
    replay.sample(8)
    snapshot = replay.get_state()
    expected = [numbers(replay.sample(8)) for _ in range(100)]  # Into the next epoch.
    for n in range(1100):
        replay.add(step(-n))
    for restored in (replay, ReplayBuffer(EPOCHS)):
        restored.set_state(pickle.loads(pickle.dumps(snapshot)))
        assert [numbers(restored.sample(8)) for _ in range(100)] == expected
        restored.close()
    assert not list(tmp_path.rglob("*.npy"))
    with pytest.raises(ValueError, match="is closed"):
        replay.add(step(0))


def test_a_snapshot_from_before_the_first_step_empties_the_buffer():
    replay = filled(PLAIN, 5)
    replay.set_state(ReplayBuffer(PLAIN, seed=7).get_state())
    assert len(replay) == 0
    for n in range(5):
        replay.add(step(n))
    assert numbers(replay.sample(8)) == numbers(filled(PLAIN, 5, seed=7).sample(8))


def test_a_damaged_snapshot_leaves_the_buffer_as_it_was():
    replay, snapshot = filled(PLAIN, 3), filled(PLAIN, 9).get_state()
    name = next(name for name in snapshot["files"] if "steps" in name)
    snapshot["files"][name] = snapshot["files"][name][:-1] + b"\xff"
    with pytest.raises(ValueError, match="damaged"):
        replay.set_state(snapshot)
    assert len(replay) == 3


def test_reads_a_stored_snapshot_of_format_1():
    snapshot = json.loads((pathlib.Path(__file__).parent / "snapshot_1.json").read_text())
    snapshot["files"] = {name: text.encode("latin-1") for name, text in snapshot["files"].items()}
    replay = ReplayBuffer(Buffer(8, sampler=jaxbuf.Online(None)))
    replay.set_state(snapshot)  # Steps 0 to 10 were added, and two were sampled.
    keys = (json.loads(x["files"]["replay.json"])["key"] for x in (replay.get_state(), snapshot))
    assert next(keys) == next(keys)
    batch = replay.sample(8)
    assert numbers(batch) == batch.data["obs"][:6, 1].tolist() == [5, 6, 7, 8, 9, 10]


def test_save_and_restore_continue_the_run(tmp_path):
    replay, restored = filled(PLAIN, 30, seed=5), ReplayBuffer(PLAIN)
    replay.sample(8)
    replay.save(tmp_path / "a")
    restored.restore(tmp_path / "a")
    chex.assert_trees_all_equal(restored.sample(8), replay.sample(8))
    assert PLAIN.size(jaxbuf.restore(tmp_path / "a", PLAIN, EXAMPLE)) == 30
    with pytest.raises(FileExistsError):
        replay.save(tmp_path / "a")

    jaxbuf.save(tmp_path / "b", PLAIN, replay.state)
    restored.clear()
    for each in restored, ReplayBuffer(PLAIN):
        each.restore(tmp_path / "b")
        assert len(each) == 30


def test_structures_survive_without_an_example(tmp_path):
    nested = ({3: np.ones(2, jnp.bfloat16), 12: None}, [jax.random.key(1), True])
    for name, example in (("nested", nested), ("class", Step(**EXAMPLE))):
        replay, by_snapshot, by_path = (ReplayBuffer(Buffer(2)) for _ in range(3))
        replay.add(example)
        replay.save(tmp_path / name)
        by_snapshot.set_state(pickle.loads(pickle.dumps(replay.get_state())))
        assert jax.tree.structure(by_snapshot.state) == jax.tree.structure(replay.state)
        if name == "class":
            with pytest.raises(ValueError, match="Pass an example"):
                by_path.restore(tmp_path / name)
        else:
            by_path.restore(tmp_path / name)
            assert jax.tree.structure(by_path.state) == jax.tree.structure(replay.state)


def test_on_two_devices():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    replay = ReplayBuffer(Buffer(64, streams=2, sharding=sharding), batch_size=8)
    for t in range(5):
        replay.add(steps([t, 100 + t]))
    snapshot, batch = replay.get_state(), replay.sample()
    assert [n // 100 for n in numbers(batch)] == [0] * 4 + [1] * 4
    replay.set_state(snapshot)
    assert numbers(replay.sample()) == numbers(batch)


def test_set_state_replaces_a_state_of_numpy_arrays():
    replay = filled(PLAIN, 3)
    snapshot = replay.get_state()
    replay.add(step(3))
    replay.state = jax.device_get(replay.state)
    replay.set_state(snapshot)
    assert len(replay) == 3


@pytest.mark.parametrize("damage", [pathlib.Path.unlink, lambda path: path.write_text("{}")])
def test_the_file_with_the_key_is_checked(damage, tmp_path, capsys):
    filled(PLAIN, 3).save(tmp_path / "a")
    damage(tmp_path / "a/replay.json")
    with pytest.raises((FileNotFoundError, ValueError), match=r"replay\.json"):
        ReplayBuffer(PLAIN, EXAMPLE).restore(tmp_path / "a")
    assert main(["verify", str(tmp_path / "a")]) == 1
    assert "replay.json" in capsys.readouterr().err


def test_iterating_refuses_a_shape_that_could_run_into_the_next_epoch():
    with pytest.raises(ValueError, match="use batch_size=4"):
        next(iter(filled(EPOCHS, 10, batch_size=(2, 4))))


def test_a_step_that_waits_is_checked_against_a_narrow_integer():
    replay = ReplayBuffer(FIFO, jax.ShapeDtypeStruct((), jnp.int4))
    replay.add(1)
    replay.add(-8)
    with pytest.raises(ValueError, match="holds 100"):
        replay.add(100)
    assert np.asarray(replay.sample(2).data).astype(int).tolist() == [1, -8]


def test_extend_pads_anything_that_numpy_can_read():
    class Ones:
        def __init__(self, length):
            self.length = length

        def __array__(self, dtype=None, copy=None):
            return np.ones(self.length, np.float32)

    replay = ReplayBuffer(PLAIN, 0.0)
    for length in (2, 3, 4):
        replay.extend(Ones(length))
    assert len(replay) == 9
