"""What XLA's GPU compiler makes of a buffer: no copy, no wait, and the memory that was promised.

The programs are compiled for an H100 and never run. `make test-gpu-compiler` runs these tests.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbuf
from benchmarks import gpu_compiler
from jaxbuf._files import npy
from tests.support import large
from tests.support.large import ADD_FIRST, EXAMPLE, SAMPLE_FIRST, SAMPLERS, VIEWS

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.optimized]

LANES = SHARDS = 2
OTHER_METHODS, FUTURE = "extend truncate ahead clear", "future subgoals add"
BUFFERS = list(
    itertools.product(VIEWS, SAMPLERS, ("device", "host", "disk"), ("plain", "vmap", "sharded"))
)
# Every view and sampler on `Device`, and every storage and layout in both orders.
QUICK = [
    ("steps", "uniform", "device", "plain", SAMPLE_FIRST),
    ("stacked", "prioritized", "device", "plain", ADD_FIRST),
    ("transitions", "online", "device", "plain", SAMPLE_FIRST),
    ("slices", "by_episode", "device", "vmap", ADD_FIRST),
    ("steps", "prioritized", "device", "vmap", SAMPLE_FIRST),
    ("crossing", "epochs", "device", "sharded", ADD_FIRST),
    ("episodes", "prioritized", "device", "sharded", SAMPLE_FIRST),
    ("steps", "uniform", "host", "plain", SAMPLE_FIRST),
    ("slices", "uniform", "host", "sharded", ADD_FIRST),
    ("steps", "epochs", "disk", "plain", ADD_FIRST),
    ("steps", "prioritized", "disk", "vmap", SAMPLE_FIRST),
    ("transitions", "online", "host", "vmap", ADD_FIRST),
    ("transitions", "uniform", "disk", "sharded", SAMPLE_FIRST),
    ("slices", "prioritized", "device", "plain", OTHER_METHODS),
    ("windows", "uniform", "device", "plain", FUTURE),
    ("windows", "prioritized", "device", "plain", SAMPLE_FIRST),
    ("steps", "uniform", "disk", "plain", "sample add"),
]
LOOPS = [
    (*buffer, order)
    for buffer in BUFFERS
    for order in (ADD_FIRST, SAMPLE_FIRST, OTHER_METHODS, FUTURE)
    if order != FUTURE or buffer[1] == "uniform"  # It does not ask the sampler.
]
# With nothing between them that might happen to order the two.
LOOPS += [
    (*x, order) for x in BUFFERS if x[1] == "uniform" for order in ("add sample", "sample add")
]


ONE_GRAPH = [
    x for x in QUICK if x[2:4] == ("device", "plain") and x[4] in (ADD_FIRST, SAMPLE_FIRST)
]


def cases(every, quick):
    assert set(quick) <= set(every)
    return [
        pytest.param(
            x, id="-".join(x).replace(" ", "_"), marks=() if x in quick else pytest.mark.full
        )
        for x in every
    ]


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    """A hand-over takes temporary memory, up to a file's size. That much could hide a copy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(npy, "FILE_BYTES", 1)
        yield


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("chunks")


def make(directory, view, sampler, storage, layout):
    more = {} if storage == "device" else {"storage": large.offloaded(storage, directory)}
    if layout == "sharded":
        more["sharding"] = NamedSharding(gpu_compiler.mesh(SHARDS), P("data"))
    return large.make(view, sampler, **more)


def in_lanes(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((LANES, *x.shape), x.dtype), tree)


@functools.cache
def findings(buffer, layout, order, copied=None):
    """For a donated loop: the bytes that each card needs beyond the arguments, and the waits."""
    scan, *arguments = large.loop(buffer, *order.split(), copied=copied)
    if layout == "vmap":
        scan, arguments = jax.vmap(scan), in_lanes(arguments)
    shardings = buffer.sharding and (buffer.sharding, buffer.sharding.update(spec=P()))
    program = gpu_compiler.compiled(scan, *arguments, shardings=shardings, donate_argnums=0)
    memory = program.memory_analysis()
    fresh_results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.temp_size_in_bytes + fresh_results, gpu_compiler.per_call(program).waits


def copies(buffer, layout, order, copied=None):
    """The extra memory, in copies of one card's part of the smallest array that grows."""
    share = {"plain": 1, "vmap": LANES, "sharded": 1 / SHARDS}[layout]
    return findings(buffer, layout, order, copied)[0] / (share * large.smallest_copy(buffer))


def waits(buffer, layout, order):
    return findings(buffer, layout, order, None)[1]


def unreported_bytes(buffer, layout):
    """What the compiler gives the state on all cards, less what `memory` says."""
    state, reported = jax.eval_shape(buffer.init, EXAMPLE), buffer.memory(EXAMPLE).device
    if layout == "vmap":
        state, reported = in_lanes(state), LANES * reported
    shardings = buffer.sharding and (buffer.sharding,)
    program = gpu_compiler.compiled(lambda x: x, state, shardings=shardings, donate_argnums=0)
    cards = SHARDS if layout == "sharded" else 1
    return cards * program.memory_analysis().argument_size_in_bytes - reported


@pytest.mark.parametrize("case", cases(LOOPS, QUICK))
def test_a_loop_copies_nothing_and_on_device_never_waits(case, directory):
    *parts, storage, layout, order = case
    buffer = make(directory, *parts, storage, layout)
    faults = {
        "copies": int(copies(buffer, layout, order)),
        "waits": waits(buffer, layout, order) if storage == "device" else 0,
    }
    assert faults == {"copies": 0, "waits": 0}


@pytest.mark.parametrize("case", cases(BUFFERS, [x[:-1] for x in QUICK]))
def test_memory_is_the_compilers_figure(case, directory):
    assert unreported_bytes(make(directory, *case), case[-1]) == 0


@pytest.mark.parametrize(
    ("storage", "layout"), [("device", "plain"), ("device", "vmap"), ("host", "sharded")]
)
@pytest.mark.parametrize("copied", [0, pytest.param(-1, marks=pytest.mark.full)])
def test_a_copy_is_seen(copied, storage, layout, directory):
    buffer = make(directory, "steps", "prioritized", storage, layout)
    assert copies(buffer, layout, "add") < 1 <= copies(buffer, layout, "add", copied)


def test_an_array_that_memory_leaves_out_is_seen():
    class Hoarding(jaxbuf.Buffer):
        def init(self, example):
            return super().init(example), jnp.zeros(1, np.int32)

    assert unreported_bytes(Hoarding(large.CAPACITY), "plain") == 4


def test_a_buffers_waits_are_seen(directory):
    assert waits(large.make(), "plain", "add?") > 0
    assert waits(make(directory, "steps", "uniform", "host", "plain"), "plain", "sample") > 0


@pytest.mark.parametrize(
    "case", cases([x for x in LOOPS if x[2:4] == ("device", "plain")], ONE_GRAPH)
)
def test_a_device_loops_body_is_one_command_buffer(case, directory):
    *parts, order = case
    scan, *arguments = large.loop(make(directory, *parts), *order.split())
    assert gpu_compiler.loop_body(scan, *arguments, donate_argnums=0) == ["kCommandBuffer"]


def test_a_body_that_calls_the_host_is_not(directory):
    scan, *arguments = large.loop(make(directory, "steps", "uniform", "host", "plain"), "sample")
    assert "kCustomCall" in gpu_compiler.loop_body(scan, *arguments, donate_argnums=0)


def shuffled(x):
    return jnp.sin(x[::-1])


def on_host(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def counted(body):
    def five_times(x):
        return lax.fori_loop(0, 5, lambda _, x: body(x), x)

    program = gpu_compiler.compiled(five_times, np.zeros(64, np.float32))
    each = gpu_compiler.per_iteration(program)
    assert gpu_compiler.per_call(program).waits == 5 * each.waits
    return each


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        pytest.param(shuffled, 0, id="none"),
        pytest.param(lambda x: lax.cond(x[0] > 0, shuffled, jnp.sort, x), 1, id="conditional"),
        pytest.param(lambda x: lax.while_loop(lambda x: x[0] > 0, shuffled, x), 1, id="loop"),
        pytest.param(on_host, 1, id="callback"),
        pytest.param(lambda x: lax.fori_loop(0, 7, lambda _, x: on_host(x), x), 7, id="nested"),
    ],
)
def test_each_kind_of_wait_is_counted(body, expected):
    assert counted(body).waits == expected


def test_launches_are_counted():
    def kernels(count):
        def body(x):
            for _ in range(count):
                x = lax.optimization_barrier(jnp.sin(x))
            return x

        return counted(body).launches

    assert kernels(5) == kernels(2) + 3


def test_callbacks_work_after_compiling():
    counted(on_host)
    assert jax.jit(on_host)(np.zeros(1, np.float32)) == 0
