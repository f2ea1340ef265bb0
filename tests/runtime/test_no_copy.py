"""No order of operations copies the ring, and nothing compiles twice.

A copy shows as temporary memory in the compiled program, so these tests allocate and time nothing.
"""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from jaxbuf import Prioritized, Transitions
from jaxbuf._offload.native import library
from tests.support import compiler
from tests.support.large import (
    ADD_FIRST,
    CAPACITY,
    EXAMPLE,
    SAMPLE_FIRST,
    SAMPLERS,
    STREAMS,
    VIEWS,
    apply,
    bytes_of,
    large_arrays,
    loop,
    make,
    offloaded,
    smallest_copy,
    steps,
)

pytestmark = pytest.mark.optimized

QUICK = [
    ("steps", "prioritized"),
    ("slices", "by_episode"),
    ("crossing", "epochs"),
]
GRID = [
    pytest.param(view, sampler, marks=() if (view, sampler) in QUICK else pytest.mark.full)
    for view in VIEWS
    for sampler in SAMPLERS
]


def temporary_bytes(buffer, *order, copied=None):
    scan, *arguments = loop(buffer, *order, copied=copied)
    return compiler.temporary_bytes(jax.jit(scan, donate_argnums=0).lower(*arguments))


@pytest.mark.parametrize(("view", "sampler"), GRID)
@pytest.mark.quick_cases("steps-prioritized", "crossing-epochs")
def test_a_training_loop_copies_nothing(view, sampler):
    buffer, order = make(view, sampler), ("sample", "add", "prioritize", "update", "add")
    assert temporary_bytes(buffer, *order) < smallest_copy(buffer)


@pytest.mark.parametrize(
    "order",
    [
        pytest.param("add sample", marks=pytest.mark.full),
        "sample? add?",
        "future extend",
        "ahead add",
        "sample truncate add",
        "sample clear? add",
    ],
)
@pytest.mark.parametrize(
    ("view", "sampler"),
    [("steps", "uniform"), pytest.param("transitions", "online", marks=pytest.mark.full)],
)
def test_no_order_copies(order, view, sampler):
    buffer = make(view, sampler)
    assert temporary_bytes(buffer, *order.split()) < smallest_copy(buffer)


@pytest.mark.parametrize(
    ("view", "storage", "order"),
    [
        ("slices", None, "items read_pairs add+priority update_rows"),
        ("windows", None, "sample subgoals add"),
        *(
            pytest.param(*x, marks=pytest.mark.full)
            for x in [
                ("steps", None, "sample extend+priority rows read_pairs update_rows add+priority"),
                ("crossing", None, "sample prioritize extend+priority items update_rows"),
                ("transitions", None, "extend+priority items sample add+priority"),
                ("windows", "disk", "add ahead subgoals update add"),
                ("transitions", "packed host", "subgoals extend sample subgoals"),
                ("episodes", "packed disk", "items read_pairs add+priority update_rows"),
            ]
        ),
    ],
)
def test_positions_and_other_views_copy_nothing(view, storage, order, tmp_path):
    buffer = make(view, "prioritized")
    buffer = offloading(view, "prioritized", storage, tmp_path) if storage else buffer
    assert temporary_bytes(buffer, *order.split()) < smallest_copy(buffer)


@pytest.mark.full
def test_an_add_between_index_and_read_copies_no_more_than_the_queue_of_starts():
    """`index` returns no state, so nothing can make the `add` wait for it."""
    buffer = make("slices", "prioritized")
    found = temporary_bytes(buffer, "items", "add+priority", "read_pairs", "update_rows")
    assert found < 4 * CAPACITY + smallest_copy(buffer)


def test_the_measure_sees_a_copy():
    # A read of the old rows that has to wait for the new ones cannot do without a copy.
    class Late(jaxbuf.Buffer):
        def sample(self, state, key, batch_size):
            later, batch = super().sample(self.add(state, steps(key)[0]), key, batch_size)
            key = jax.random.fold_in(key, batch.data["reward"].argmax())
            return later, super().sample(state, key, batch_size)[1]

    assert temporary_bytes(Late(CAPACITY, streams=STREAMS), "sample") > CAPACITY


def offloading(view, sampler, storage, directory):
    if not library.get():
        pytest.skip("on the CPU, the portable callback copies its operands again")
    return make(view, sampler, storage=offloaded(storage, directory))


QUICK_OFFLOADING = [
    ("steps", "uniform", "disk", "sample? extend?"),
    ("stacked", "epochs", "host", ADD_FIRST),
    ("episodes", "prioritized", "disk", ADD_FIRST),
    ("transitions", "online", "disk", SAMPLE_FIRST),
    ("slices", "uniform", "packed host", SAMPLE_FIRST),
    ("steps", "uniform", "packed disk", "ahead update? add"),
]
# Any two of a view, a sampler, a storage and an order meet.
WAYS = list(itertools.product(("host", "disk"), (ADD_FIRST, SAMPLE_FIRST)))
OFFLOADING = [
    (view, sampler, *WAYS[(i + j) % len(WAYS)])
    for i, view in enumerate(VIEWS)
    for j, sampler in enumerate(SAMPLERS)
]
OFFLOADING += [
    (*pair, ("host", "disk")[(i + j) % 2], order)
    for i, pair in enumerate([("steps", "uniform"), ("transitions", "online")])
    for j, order in enumerate(["add sample", "sample add", "ahead add", "sample? extend?"])
]
OFFLOADING += [
    (view, "uniform", ("packed host", "packed disk")[(i + j) % 2], order)
    for i, view in enumerate(["steps", "slices", "transitions"])
    for j, order in enumerate(
        [ADD_FIRST, SAMPLE_FIRST, "ahead update? add", "update sample extend update"]
    )
]


@pytest.mark.parametrize(
    ("view", "sampler", "storage", "order"),
    QUICK_OFFLOADING
    + [pytest.param(*x, marks=pytest.mark.full) for x in OFFLOADING if x not in QUICK_OFFLOADING],
)
@pytest.mark.quick_cases(
    "transitions-online-disk-sample prioritize update add",
    "steps-uniform-packed disk-ahead update? add",
)
def test_offloading_copies_nothing(view, sampler, storage, order, tmp_path):
    buffer = offloading(view, sampler, storage, tmp_path)
    assert temporary_bytes(buffer, *order.split()) < smallest_copy(buffer)


@pytest.mark.parametrize(
    "order",
    ["sample add", *(pytest.param(x, marks=pytest.mark.full) for x in ("add sample", "ahead add"))],
)
@pytest.mark.parametrize(
    ("view", "sampler", "storage"),
    [
        ("steps", "uniform", "disk"),
        pytest.param("transitions", "prioritized", "host", marks=pytest.mark.full),
        pytest.param("slices", "uniform", "packed disk", marks=pytest.mark.full),
    ],
)
def test_offloading_copies_nothing_under_vmap(view, sampler, storage, order, tmp_path):
    buffer = offloading(view, sampler, storage, tmp_path)
    scan, *arguments = loop(buffer, *order.split())
    lanes = jax.eval_shape(lambda x: jax.vmap(lambda _: x)(np.arange(2)), arguments)
    program = jax.jit(jax.vmap(scan), donate_argnums=0).lower(*lanes)
    assert compiler.temporary_bytes(program) < 2 * smallest_copy(buffer)


@pytest.mark.parametrize(
    "copied", [0, *(pytest.param(x, marks=pytest.mark.full) for x in range(1, 8))]
)
def test_the_measure_sees_a_copy_of_each_array(copied, tmp_path):
    buffer = offloading("slices", "prioritized", "disk", tmp_path)
    # The marks, the starts, three levels of the tree, a resident column, and the short ring's two.
    arrays = large_arrays(jax.eval_shape(buffer.init, EXAMPLE))
    assert len(arrays) == 8
    found = temporary_bytes(buffer, "add", copied=copied)
    assert found >= bytes_of(arrays[copied]) >= smallest_copy(buffer)


def test_calls_from_python_keep_the_ring_where_it_is():
    buffer = jaxbuf.Buffer(4096, streams=STREAMS, sampler=Prioritized())

    def places(state):
        return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(state) if x.size >= 4096]

    state, batch, key = buffer.init(EXAMPLE), None, jax.random.key(0)
    before = places(state)
    for name in ("add", "sample", "extend", "prioritize", "update", "future", "truncate", "clear"):
        state, batch = apply(buffer, name, key, state, batch)
        assert places(state) == before, name
    assert len(before) >= 4


@pytest.mark.parametrize(("view", "sampler"), [(v, s) for v in VIEWS for s in SAMPLERS])
def test_bookkeeping_stays_within_its_bytes_per_row(view, sampler):
    state = jax.eval_shape(make(view, sampler).init, EXAMPLE)
    extra = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) / CAPACITY - 328
    assert 0 < extra <= (4 if (view, sampler) == ("steps", "uniform") else 16)


def test_nothing_compiles_twice(caplog):
    def run(reward, done, key):
        buffer = jaxbuf.Buffer(77, view=Transitions(gamma=0.5), sampler=Prioritized())
        state = buffer.init({"reward": 0.0})
        for _ in range(2):
            state = buffer.add(state, {"reward": reward}, terminated=done)
            state, batch = buffer.sample(state, key, 4)
            state = buffer.update_priorities(state, batch.index, batch.probability)
        return buffer.size(state)

    key, array, weak, no = jax.random.key(0), jnp.float32(1), jnp.asarray(1.0), jnp.array(False)
    run(weak, no, key)
    with jax.log_compiles():
        for reward, done in ((1.0, False), (np.float64(1), np.int64(0)), (array, no), (2, 1)):
            assert int(run(reward, done, key)) == 2
    assert [x.message for x in caplog.records if "Compiling" in x.message] == []


def test_a_scalar_step_and_an_array_step_give_one_type_of_state():
    buffer = jaxbuf.Buffer(8)

    @jax.jit
    @chex.assert_max_traces(n=1)
    def size(state):
        return buffer.size(state)

    state = buffer.init({"reward": 0.0})
    for count, reward in enumerate((1.0, jnp.ones(()), np.float64(1))):
        assert size(state) == count
        state = buffer.add(state, {"reward": reward})
