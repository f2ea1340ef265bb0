"""Random sequences of calls give what the model in `support/model.py` says."""

import dataclasses
import itertools

import jax
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jaxbuf
from jaxbuf import (
    Episodes,
    Online,
    Prioritized,
    Slices,
    Stack,
    Steps,
    Transitions,
    Uniform,
    Windows,
)
from tests.support.lockstep import BATCH, Calls, Lockstep

FIRST, ZEROS = {"obs": Stack(3)}, {"obs": Stack(2, fill="zeros", axis=0)}
BOTH = {"obs": Stack(4, fill="zeros"), "reward": Stack(2)}


def discount_of(step):
    return (step["obs"][0] % 3).astype("float32") / 2


# Each view, and its `stack` again for the model.
VIEWS = {
    "steps": (Steps(), {}),
    "steps_stacked": (Steps(stack=BOTH), BOTH),
    "slices": (Slices(3), {}),
    "slices_of_one": (Slices(1), {}),
    "slices_padded": (Slices(5, stride=2, pad=True, stack=ZEROS), ZEROS),
    "slices_sparse": (Slices(2, stride=3, pad=False), {}),
    "crossing": (Slices(4, cross_episodes=True), {}),
    "crossing_one": (Slices(1, cross_episodes=True), {}),
    "crossing_strided": (Slices(3, stride=2, cross_episodes=True, stack=FIRST), FIRST),
    "crossing_sparse": (Slices(2, stride=5, cross_episodes=True), {}),
    "episodes": (Episodes(5), {}),
    "episodes_stacked": (Episodes(3, stack=FIRST), FIRST),
    "one_step": (Transitions(gamma=0.9), {}),
    "two_steps": (Transitions(2, gamma=0.5, stack=FIRST), FIRST),
    "long": (Slices(16, cross_episodes=True), {}),
    "long_padded": (Slices(16, pad=True), {}),
    "discounted": (Transitions(4, gamma=0.5, stack=ZEROS, discount=discount_of), ZEROS),
    "three_steps": (Transitions(3, gamma=0.5, stack=BOTH), BOTH),
    "no_reward": (Transitions(2, gamma=0.5, reward=None, stack=FIRST), FIRST),
    "windows": (Windows({"obs": [3, -2, 0], "reward": range(4)}, final=["obs"]), {}),
    "windows_of_zeros": (
        Windows({"obs": [-1, 1, 1], "reward": [5]}, fill="zeros", final="obs"),
        {},
    ),
    "windows_behind": (Windows({"obs": [-4, -1]}), {}),
}
SAMPLERS = {
    "uniform": Uniform(),
    "by_episode": Uniform(over="episodes"),
    "prioritized": Prioritized(0.7, eps=0.01),
    "epochs": jaxbuf.WithoutReplacement(),
    "online": Online(),
    "online_by_episode": Online(Uniform(over="episodes")),
    "online_prioritized": Online(Prioritized(1.0, eps=0.01)),
    "fifo": Online(None),
}
WRITING = ["write"] * 9 + ["sample"] * 8 + ["truncate", "update_priorities", "update_priorities"]
EVERYTHING = WRITING * 2 + ["update", "sample_future", "read", "shift"] * 3 + ["clear"]
NAMING = (
    ["write", "read_named"] * 8
    + ["sample"] * 6
    + ["update_named", "go_through", "update_priorities"] * 2
    + ["relabel", "truncate"]
)

# One program each for writing and for sampling.
FEW_CALLS = Calls(lengths=(27,), shapes=((2, BATCH // 2),), halves=True)


@pytest.fixture
def quick_compiles():
    """Compiling takes most of these tests' time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def hold_to_model(
    folder, view, sampler, storage, rows, streams, calls, operations, runs, middle="checkpoint"
):
    view, stack = VIEWS[view]
    # Host and Disk keep 8 rows of each stream on the device.
    storage = {
        "device": jaxbuf.Device(),
        "host": jaxbuf.Host(device_steps=1, resident=["note"]),
        "disk": jaxbuf.Disk(folder / "chunks", device_steps=1, resident=["note"]),
        "packed_host": jaxbuf.Host(device_steps=1, compress=True, writable=["note"]),
        "packed_disk": jaxbuf.Disk(
            folder / "chunks", device_steps=1, compress="obs", writable="note"
        ),
    }[storage]
    buffer = jaxbuf.Buffer(
        rows * (streams or 1),
        streams=streams,
        view=view,
        sampler=SAMPLERS[sampler],
        storage=storage,
    )
    some = st.lists(st.sampled_from(operations), min_size=20, max_size=30)
    supplied = []

    @settings(max_examples=runs, phases=[Phase.generate])
    @given(some, some, st.integers(0, 2**32))
    def run(before, after, seed):
        both = Lockstep(buffer, stack, calls, folder, seed)
        both.run([*before, middle, *after, "sample"])
        supplied.append(both.supplied)

    run()
    assert sum(supplied) > 10 * runs


# `Lockstep` tells rows by their number and stream, so every choice of leaves has those.
SOME_LEAVES = (("number", "stream", "obs"), ("number", "stream", "reward", "note"))
WITH_LEAVES = Calls(lengths=(None, 13), shapes=((BATCH,),), halves=True, leaves=SOME_LEAVES)

COVERING = [
    ("windows", "online_prioritized", "packed_disk", 24, 2, WITH_LEAVES),
    ("windows_of_zeros", "by_episode", "device", 13, 3, Calls(final=(True, False), halves=True)),
    ("windows_behind", "epochs", "host", 24, None, Calls(halves=True)),
    ("no_reward", "uniform", "disk", 24, 2, WITH_LEAVES),
    ("one_step", "uniform", "device", 24, 2, WITH_LEAVES),
    ("discounted", "fifo", "host", 24, 2, WITH_LEAVES),
    ("steps_stacked", "uniform", "disk", 24, 2, WITH_LEAVES),
    ("slices_padded", "uniform", "packed_host", 24, 2, WITH_LEAVES),
    ("steps", "prioritized", "disk", 24, 3, Calls(mask=(False,), halves=True)),
    ("slices", "by_episode", "device", 13, 2, Calls(final=(False,))),
    ("slices_padded", "online_prioritized", "host", 25, 3, Calls(online=(True, False))),
    ("crossing_strided", "online", "disk", 24, None, Calls()),
    ("discounted", "uniform", "packed_disk", 24, 3, Calls(ns=(1, 2, 4), halves=True)),
    ("crossing", "prioritized", "packed_host", 40, 2, Calls(halves=True)),
    ("episodes", "fifo", "device", 11, 4, Calls()),
    (
        "three_steps",
        "epochs",
        "host",
        24,
        2,
        Calls(final=(True, False), gammas=(0.8, 1.0), halves=True),
    ),
]


def name(value):
    return "" if isinstance(value, Calls) else None


@pytest.mark.parametrize("view, sampler, storage, rows, streams, calls", COVERING, ids=name)
@pytest.mark.quick_cases(
    "windows-online_prioritized-packed_disk-24-2-",
    "steps-prioritized-disk-24-3-",
    "slices_padded-online_prioritized-host-25-3-",
    "slices-by_episode-device-13-2-",
    "episodes-fifo-device-11-4-",
    "three_steps-epochs-host-24-2-",
)
def test_every_call(view, sampler, storage, rows, streams, calls, effort, tmp_path, quick_compiles):
    runs = effort(quick=5, full=8)
    hold_to_model(tmp_path, view, sampler, storage, rows, streams, calls, EVERYTHING, runs)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    "view, rows, sampler",
    [
        ("one_step", 2, "prioritized"),
        full("slices", 3, "online_by_episode"),
        full("steps", 1, "epochs"),
        full("steps_stacked", 4, "prioritized"),
        full("slices_of_one", 2, "by_episode"),
        full("slices_padded", 6, "online_prioritized"),
        full("slices_sparse", 2, "epochs"),
        full("crossing", 4, "online_prioritized"),
        full("crossing_strided", 5, "online_by_episode"),
        full("crossing_sparse", 2, "online_by_episode"),
        full("episodes", 5, "prioritized"),
        full("episodes_stacked", 5, "by_episode"),
        full("three_steps", 7, "online_prioritized"),
        full("windows", 6, "online_by_episode"),
        full("windows_behind", 5, "prioritized"),
    ],
)
def test_the_tightest_ring(view, rows, sampler, tmp_path, quick_compiles):
    calls = Calls(lengths=(None, 9), shapes=((BATCH,),))
    hold_to_model(tmp_path, view, sampler, "device", rows, 3, calls, EVERYTHING, runs=8)


@pytest.mark.full
@pytest.mark.parametrize(
    "view, sampler, streams, runs",
    [("one_step", "fifo", 7, 8), ("slices_padded", "prioritized", 200, 1)],
    ids=["a long round of turns", "a deep tree"],
)
def test_many_streams(view, sampler, streams, runs, tmp_path, quick_compiles):
    calls = Calls(lengths=(None, 4), shapes=((2, 40),))
    hold_to_model(tmp_path, view, sampler, "device", 21, streams, calls, WRITING, runs)


@pytest.mark.parametrize("view", ["long", full("long_padded")])
def test_long_slices_that_seldom_pass_the_rings_end(view, tmp_path, quick_compiles):
    calls = Calls(lengths=(27,), shapes=((3,),))
    hold_to_model(tmp_path, view, "uniform", "device", 48, 2, calls, WRITING, runs=4)


# Any two of a kind of view, a kind of sampler and a storage meet. A kind's variants take turns.
VIEW_KINDS = [
    ("steps", "steps_stacked"),
    ("slices", "slices_padded", "slices_sparse", "slices_of_one"),
    ("crossing", "crossing_strided"),
    ("episodes", "episodes_stacked"),
    ("one_step", "two_steps", "three_steps"),
    ("windows", "windows_of_zeros", "windows_behind"),
]
SAMPLER_KINDS = [
    ("uniform", "by_episode", "by_episode"),
    ("prioritized",),
    ("epochs",),
    ("online_prioritized", "online_by_episode"),
    ("fifo", "online"),
]
PLACES = [("device", "native"), *itertools.product(("host", "disk"), ("native", "portable"))]
GRID = [
    (views[j % len(views)], samplers[i % len(samplers)], *PLACES[(i + j) % len(PLACES)])
    for i, views in enumerate(VIEW_KINDS)
    for j, samplers in enumerate(SAMPLER_KINDS)
]


@pytest.mark.full
@pytest.mark.optimized
@pytest.mark.parametrize("view, sampler, storage, path", GRID, indirect=["path"])
def test_the_grid(view, sampler, storage, path, tmp_path):
    hold_to_model(tmp_path, view, sampler, storage, 24, 3, FEW_CALLS, WRITING, runs=4)


@pytest.mark.full
@pytest.mark.parametrize(
    "view, storage, path",
    [
        ("steps_stacked", "packed_host", "native"),
        ("steps_stacked", "packed_disk", "portable"),
        ("slices_padded", "packed_host", "portable"),
        ("slices_padded", "packed_disk", "native"),
        ("episodes", "packed_host", "native"),
        ("episodes", "packed_disk", "portable"),
        ("three_steps", "packed_host", "portable"),
        ("three_steps", "packed_disk", "native"),
    ],
    indirect=["path"],
)
def test_compressed_and_writable_leaves(view, storage, path, tmp_path, quick_compiles):
    calls = Calls(lengths=(27,), shapes=((BATCH,),), halves=True)
    hold_to_model(tmp_path, view, "uniform", storage, 24, 3, calls, EVERYTHING, runs=4)


def hold_positions(folder, view, sampler, storage, others, rows=24, streams=2, also=(), **more):
    views, operations = tuple(VIEWS[x] for x in others), [*NAMING, *also]
    calls = Calls(lengths=(11,), shapes=((BATCH,),), priority=("each", "each", "one"), views=views)
    if view.startswith("windows"):
        calls = dataclasses.replace(calls, leaves=(None, SOME_LEAVES[0]))
    hold_to_model(folder, view, sampler, storage, rows, streams, calls, operations, 6, **more)


@pytest.mark.parametrize(
    "view, sampler, storage, others",
    [
        ("three_steps", "prioritized", "packed_host", ("steps", "slices_padded")),
        ("crossing_one", "online_prioritized", "device", ("episodes", "two_steps")),
    ],
)
@pytest.mark.quick_cases("three_steps-prioritized-packed_host-others0")
def test_positions_other_views_and_the_whole_buffer(
    view, sampler, storage, others, tmp_path, quick_compiles
):
    hold_positions(tmp_path, view, sampler, storage, others)


STORAGES = ("device", "host", "disk", "packed_host", "packed_disk")


@pytest.mark.full
@pytest.mark.parametrize("number, view", list(enumerate(VIEWS)))
def test_each_view_with_positions(number, view, tmp_path, quick_compiles):
    names, samplers = list(VIEWS), list(SAMPLERS)
    others = [names[(number + i) % len(names)] for i in (3, 7, 14)]
    sampler, storage = samplers[number % len(samplers)], STORAGES[number % len(STORAGES)]
    if view.startswith("long") and sampler == "fifo":
        sampler = "online"  # A queue alone gives one item per 16 rows, too few to show anything.
    streams, also = (None, 2, 3)[number % 3], ["clear", "checkpoint"]
    middle = "checkpoint" if view == "discounted" else "reopen"  # A function is not saved.
    options = {"rows": 32, "streams": streams, "also": also, "middle": middle}
    hold_positions(tmp_path, view, sampler, storage, others, **options)


@pytest.mark.full
@pytest.mark.parametrize("number, view", list(enumerate(VIEWS)))
def test_each_view_with_priorities_that_come_with_steps(number, view, tmp_path, quick_compiles):
    calls = Calls(lengths=(None, 13), shapes=((BATCH,),), priority=("each", "each", "one", None))
    storage, operations = ("device", "device", "host")[number % 3], [*WRITING * 2, "clear"]
    hold_to_model(tmp_path, view, "prioritized", storage, 24, 2, calls, operations, runs=8)
