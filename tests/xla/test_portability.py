"""What a GPU or TPU needs, checked without one: the lowered programs, and the paths they take."""

import re

import jax
import jax.extend
import numpy as np
import pytest

import jaxbuf
from jaxbuf._offload.program import callback
from tests.support import devices
from tests.support.devices import (
    COVER,
    EXAMPLE,
    FULL,
    HOST,
    assert_same,
    check_batches,
    cover,
    make,
    mesh_of,
    trained,
)
from tests.support.platforms import pretend

needs_two = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
SHARDS = [pytest.param(1, marks=pytest.mark.full), pytest.param(2, marks=needs_two)]
# A view only says where items start, and a sampler only picks among starts. So each view with one
# sampler, and each sampler with both kinds of start, reach all the code.
OTHER_KIND = [
    ("transitions", "uniform"),
    ("slices", "epochs"),
    ("crossing", "online"),
    ("episodes", "by_episode"),
    ("stacked", "queue"),
    ("steps", "prioritized"),
]


def faults_on_accelerators(buffer):
    program = jax.jit(lambda key: devices.use_every_method(buffer, buffer.init(EXAMPLE), key))
    traced = program.trace(jax.random.key(0))
    return [
        (platform, fault)
        for platform in ("tpu", "cuda")
        for fault in faults(traced.lower(lowering_platforms=(platform,)).as_text())
    ]


def faults(text):
    """What an accelerator lacks, or does slowly or inexactly."""
    # Attributes, such as `dense<0> : tensor<1x2xi64>`, are not computed with.
    text = re.sub(r"= dense<[^>]*> : tensor<[\dx]*i64>(?=[,}])", "", text)
    patterns = {
        "callback": r"callback|stablehlo\.(send|recv|infeed|outfeed)",
        "64 bits": r"tensor<(\d+x)*(f|i|ui)64>",
        "matrix product": r"stablehlo\.(dot|convolution)",
    }
    return [name for name, pattern in patterns.items() if re.search(pattern, text)]


def test_the_search_for_faults_finds_them():
    def program(x):
        return jax.pure_callback(np.copy, x, x @ x)

    with jax.enable_x64():
        text = jax.jit(program).lower(np.eye(2)).as_text()
    assert faults(text) == ["callback", "64 bits", "matrix product"]


@pytest.mark.parametrize(
    ("view", "sampler"), COVER + [pytest.param(*x, marks=pytest.mark.full) for x in OTHER_KIND]
)
@pytest.mark.quick_cases("transitions-prioritized", "stacked-epochs", "episodes-queue")
def test_every_method_lowers_for_tpu_and_cuda(view, sampler):
    assert not faults_on_accelerators(make(view, sampler))


@needs_two
def test_a_sharded_buffer_lowers():
    assert not faults_on_accelerators(make("slices", "online", mesh=mesh_of()))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize(("view", "sampler"), COVER)
def test_no_loop_runs_over_the_batch(view, sampler):
    buffer, size = make(view, sampler), 1009

    def program(state, key):
        state, batch = buffer.sample(state, key, size)
        state = buffer.update_priorities(state, batch.index, batch.probability)
        return buffer.update(state, batch.index, {"reward": batch.mask.astype(np.float32)})

    state = jax.eval_shape(lambda: buffer.init(EXAMPLE))
    found = list(equations(jax.make_jaxpr(program)(state, jax.random.key(0)).jaxpr))
    assert any(x.primitive.name == "gather" for x in found)
    assert all(x.params["length"] <= 32 for x in found if x.primitive.name == "scan")
    # The queue makes one pass for each distinct backlog among the streams, each over all rows.
    queues = isinstance(buffer.sampler, jaxbuf.Online)
    assert any(x.primitive.name == "while" for x in found) == queues


@pytest.mark.parametrize("shards", SHARDS)
def test_the_portable_callback_gives_the_same_batches(shards, monkeypatch, tmp_path):
    mesh = mesh_of() if shards > 1 else None
    expected = trained(make(mesh=mesh))[1]
    monkeypatch.setattr(callback, "either", lambda routes, _, *x: list(routes.portably(*x)))
    monkeypatch.setattr(callback, "_SAFE_OPERAND_BYTES", 1000)  # Blocks then travel in pieces.
    pretend("cpu", monkeypatch)
    buffer = make("steps", "uniform", jaxbuf.Disk(tmp_path, device_steps=8), mesh)
    state, batches = trained(buffer)
    assert_same(batches, expected)
    assert buffer.stats(state)["disk_rows"] > 0
    buffer.close(state)


@cover("stacked", "slices", "transitions")
def test_x64_widens_nothing(view, sampler):
    buffer = make(view, sampler, HOST if view == "transitions" else None)
    with jax.enable_x64():
        results = jax.eval_shape(
            lambda key: devices.use_every_method(buffer, buffer.init(EXAMPLE), key),
            jax.random.key(0),
        )
    assert max(x.dtype.itemsize for x in jax.tree.leaves(results)) == 4


@cover("steps")
def test_x64_gives_the_same_batches(view, sampler):
    expected = trained(make(view, sampler))[1]
    with jax.enable_x64():
        assert_same(trained(make(view, sampler))[1], expected)


@pytest.mark.parametrize("storage", [pytest.param(None, marks=pytest.mark.full), HOST])
@pytest.mark.parametrize("shards", SHARDS)
def test_a_compiled_loop_makes_no_implicit_transfer(shards, storage):
    mesh = mesh_of() if shards > 1 else None
    buffer = make(storage=storage, mesh=mesh)
    everywhere = mesh and jax.NamedSharding(mesh, jax.P())
    key, lengths = jax.device_put((jax.random.key(0), FULL), everywhere)
    state = buffer.init(EXAMPLE)
    # Callbacks may run on other threads, which a `with` block would not cover.
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        state, batches = jax.block_until_ready(devices.trainer(buffer)(state, key, lengths))
    finally:
        jax.config.update("jax_transfer_guard", None)
    check_batches("steps", batches, shards=shards)
    buffer.close(state)
