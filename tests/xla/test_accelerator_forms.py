"""The forms that a GPU or TPU gets give what the model says, when they run on the CPU."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbuf
from jaxbuf._offload.host import calls
from jaxbuf._samplers.round_robin import round_robin
from jaxbuf._xla import tiles
from tests.runtime.test_model import COVERING, EVERYTHING, hold_to_model, name
from tests.support import devices
from tests.support.devices import EXAMPLE, assert_same, cover, make, trained
from tests.support.platforms import pretend


@pytest.mark.parametrize(
    "platform, view, sampler, storage, rows, streams, calls",
    [(platform, *x) for platform in ("gpu", "tpu") for x in COVERING],
    ids=name,
)
@pytest.mark.quick_cases("gpu-slices_padded-online_prioritized-host-25-3-")
def test_the_model_holds(
    platform, view, sampler, storage, rows, streams, calls, tmp_path, monkeypatch
):
    pretend(platform, monkeypatch)
    hold_to_model(tmp_path, view, sampler, storage, rows, streams, calls, EVERYTHING, runs=3)


@cover("transitions")
@pytest.mark.parametrize("platform", [pytest.param("gpu", marks=pytest.mark.full), "tpu"])
@pytest.mark.optimized(quick=False)
def test_batches_are_the_same_bit_for_bit(platform, view, sampler, monkeypatch):
    expected = trained(make(view, sampler, rows=1100))[1]  # The sum tree then has two levels.
    pretend(platform, monkeypatch)
    assert_same(trained(make(view, sampler, rows=1100))[1], expected)


@pytest.mark.parametrize(("streams", "size"), [(2, 7), (128, 50), (300, 700)])
@pytest.mark.quick_cases("128-50")
def test_the_queue_is_served_in_the_same_order(streams, size, monkeypatch):
    rng, cases = np.random.default_rng(0), 60
    most = rng.choice([1, 2, 5, 2 * size], (cases, 1))
    waiting = rng.integers(0, most + 1, (cases, streams)) * (rng.random((cases, streams)) < 0.5)
    waiting[::3] *= rng.random((cases // 3, streams)) < 0.05
    arguments = jnp.int32(waiting), jnp.int32(rng.integers(streams, size=cases))

    def served(waiting, turn):
        stream, round_, count, *rest = round_robin(waiting, turn, size)
        return jnp.where(jnp.arange(size) < count, jnp.stack([stream, round_]), 0), count, rest

    expected = jax.jit(jax.vmap(served))(*arguments)
    pretend("gpu", monkeypatch)
    assert_same(jax.jit(jax.vmap(lambda *x: served(*x)))(*arguments), expected)


def test_goals_are_the_same_in_episodes_of_any_length(monkeypatch):
    # After the long episodes come 4,096 of one step, which bring their numbers round again.
    ends = np.cumsum([5000, 2048, 2049, 1, *[1] * 4095, 3000]) - 1
    steps = np.arange(ends[-1] + 2500, dtype=np.int32)

    def goals():
        buffer, key = jaxbuf.Buffer(len(steps) - 100), jax.random.key(0)
        state = buffer.extend(buffer.init(0), steps, terminated=np.isin(steps, ends))
        return buffer.sample_future(state, key, buffer.sample(state, key, 2048)[1].index)[1]

    expected = goals()
    pretend("gpu", monkeypatch)
    assert_same(goals(), expected)


@pytest.mark.parametrize(
    ("far", "crossing"), [(0, []), (1, [16]), (16, [16]), (17, [32]), (64, [64])]
)
@pytest.mark.quick_cases("0-crossing0", "17-crossing3")
def test_only_the_far_rows_cross_in_one_transfer(far, crossing, monkeypatch):
    pretend("gpu", monkeypatch)
    seen, gather = [], calls.gather_packed

    def counted(reads, call):
        seen.extend(x.nbytes // 12 for x in call.results)
        gather(reads, call)

    monkeypatch.setattr(calls, "gather_packed", counted)
    buffer = jaxbuf.Buffer(128, sampler=jaxbuf.Online(None), storage=jaxbuf.Host(device_steps=64))
    numbers = np.arange(64 + far, dtype=np.int32)
    steps = {"a": numbers, "b": np.uint8(numbers[:, None] + np.arange(8))}
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    _, batch = buffer.sample(state, jax.random.key(0), 64)
    assert_same(batch.data, jax.tree.map(lambda x: x[:64], steps))
    assert seen == crossing
    buffer.close(state)


def test_init_says_what_to_set_without_a_cpu_backend(monkeypatch):
    def local_devices(backend=None):
        raise RuntimeError(f"Unknown backend {backend}")

    pretend("gpu", monkeypatch)
    monkeypatch.setattr(jax, "local_devices", local_devices)
    assert int(make().size(make().init(EXAMPLE))) == 0
    with pytest.raises(RuntimeError, match=r"set JAX_PLATFORMS=.*,cpu"):
        make(storage=devices.HOST).init(EXAMPLE)


@pytest.mark.parametrize("width", [1, 6, 16, 25, 127, 128, 129, 300])
@pytest.mark.quick_cases("25", "129", "1")
def test_lines_hold_rows_of_any_width(width):
    rng, rows = np.random.default_rng(width), 300
    matrix = rng.integers(0, 256, (rows, width), np.uint8)
    lines = np.resize(matrix, tiles.shape_of(rows, width))
    index, mask, column = np.int32(rng.permutation(rows)[:200]), rng.random(200) < 0.8, width // 3
    values = rng.integers(0, 256, (200, width - column), np.uint8)
    matrix[index[mask], column:] = values[mask]

    @jax.jit
    def written(lines):
        lines = tiles.put_rows(lines, jnp.asarray(index), values, mask, width, column)
        return tiles.take_rows(lines, jnp.arange(rows), width)

    np.testing.assert_array_equal(written(lines), matrix)


def padding_on_a_tpu(shape):
    """The most by which tiles of 8 by 128 enlarge an array, in either order of its last axes."""
    if len(shape) == 1:
        return -(-shape[0] // 1024) * 1024 / shape[0]
    a, b = shape[-2:]
    return max(-(-x // 8) * 8 * -(-y // 128) * 128 for x, y in ((a, b), (b, a))) / (a * b)


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
@pytest.mark.quick_cases("tpu")
def test_no_large_array_of_a_tpu_program_is_padded(platform, monkeypatch):
    pretend(platform, monkeypatch)
    storage = jaxbuf.Host(device_steps=2**20, resident=["reward"])
    buffer = make("transitions", "online", storage, rows=2**20 + 7)
    program = jax.jit(lambda key: devices.use_every_method(buffer, buffer.init(EXAMPLE), key))
    text = program.lower(jax.random.key(0)).as_text()
    shapes = {tuple(map(int, x.split("x"))) for x in re.findall(r"tensor<([\dx]+)x[a-z]", text)}
    # What is left out belongs to one batch or one hand-over, whatever the capacity.
    large = [x for x in shapes if math.prod(x) >= 2**20 and x[0] >= 2**15]
    assert len(large) >= 5
    assert (max(map(padding_on_a_tpu, large)) < 1.07) == (platform == "tpu")


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("platform", ["gpu", pytest.param("tpu", marks=pytest.mark.full)])
@pytest.mark.full
def test_they_work_under_the_users_own_shard_map(platform, monkeypatch):
    def run(buffer, key):
        state, results = devices.use_every_method(buffer, buffer.init(EXAMPLE), key[0])
        buffer.close(state)
        return results[0].data.first["obs"]

    def batches(storage):
        program = functools.partial(run, make("transitions", "online", storage))
        mapped = jax.shard_map(
            program, mesh=devices.mesh_of(), in_specs=jax.P("data"), out_specs=jax.P("data")
        )
        return jax.jit(mapped)(jax.random.split(jax.random.key(0)))

    expected = batches(None)
    pretend(platform, monkeypatch)
    assert_same(batches(devices.HOST), expected)
