"""Any dtype and any pytree comes back bit for bit: from the device, the disk and a checkpoint."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxbuf
from tests.support.numbered import key

pytestmark = pytest.mark.optimized(quick=False)

CAPACITY, WRITTEN = 24, 30
NAMES = """bool int2 int4 int8 int16 int32 uint2 uint4 uint8 uint16 uint32 float4_e2m1fn float8_e3m4
float8_e4m3 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu bfloat16 float16 float32 complex64""".split()  # noqa: SIM905


def noise(dtype, *shape):
    """Random bit patterns for `WRITTEN` steps."""
    dtype, rng = jnp.dtype(dtype), np.random.default_rng(0)
    limit = 2 if dtype == np.bool_ else 2 ** min(8, jax.dtypes.itemsize_bits(dtype))
    raw = rng.integers(limit, size=(WRITTEN, *shape, dtype.itemsize), dtype=np.uint8)
    values = raw.view(dtype)[..., 0]
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        values[values != values] = 1  # XLA may change the payload of a narrow NaN in any copy.
    return values


def bits(leaf):
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.asarray(leaf)[-CAPACITY:].tobytes()


def assert_round_trip(steps, storage, folder):
    storage = (
        jaxbuf.Disk(folder / "chunks", device_steps=8) if storage == "disk" else jaxbuf.Device()
    )
    buffer = jaxbuf.Buffer(CAPACITY, sampler=jaxbuf.Online(None), storage=storage)
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), steps)
    state = buffer.extend(buffer.init(example), steps)
    jaxbuf.save(folder / "saved", buffer, state)
    for source in (state, jaxbuf.restore(folder / "saved", buffer, example)):
        data = buffer.sample(source, key(), CAPACITY)[1].data
        assert jax.tree.structure(data) == jax.tree.structure(steps)
        pairs = zip(jax.tree.leaves_with_path(data), jax.tree.leaves(steps), strict=True)
        for (path, got), added in pairs:
            assert (got.dtype, got.shape) == (added.dtype, (CAPACITY, *added.shape[1:])), path
            assert bits(got) == bits(added), path
        buffer.close(source)


on_each_storage = pytest.mark.parametrize("storage", ["device", "disk"])


@pytest.mark.optimized
@on_each_storage
@pytest.mark.quick_cases("disk")
def test_every_dtype(storage, tmp_path):
    steps = {name: noise(name, 3) for name in NAMES}
    steps["odd_floats"] = np.tile(np.float32([np.nan, -0.0, np.inf, 1e-45]), (WRITTEN, 1))
    steps["key"] = jax.random.wrap_key_data(noise("uint32", 2))
    steps["rbg_keys"] = jax.random.wrap_key_data(noise("uint32", 3, 4), impl="rbg")
    steps["empty"], steps["wide"] = noise("float32", 2, 0), noise("bfloat16", 20, 33)
    assert_round_trip(steps, storage, tmp_path)


@on_each_storage
def test_64_bit_dtypes(storage, tmp_path):
    with jax.enable_x64(True):
        names = ("int64", "uint64", "float64", "complex128", "uint8")
        assert_round_trip({name: noise(name, 3) for name in names}, storage, tmp_path)


@struct.dataclass
class Flax:
    obs: object
    name: str = struct.field(pytree_node=False)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Keyless:
    inner: object

    def tree_flatten(self):
        return (self.inner,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


Pair = collections.namedtuple("Pair", "left right")
_x, _y = noise("int32"), noise("int32", 2)[:, 1]
TREES = {
    "nested": {
        "a/b": _x,
        "a": {"b": _y, "": _x, "..": _y, "é ü": _x},
        "numbered": {3: _x, 10: _y},
        "containers": [Pair(_x, None), (), Flax(_y, "static"), Keyless(_x), {}],
        "ordered": collections.OrderedDict(z=_x, a=_y),
    },
    "bare": noise("uint8", 5),
    "no_bytes": {"empty": noise("int32", 0)},
}


@on_each_storage
@pytest.mark.parametrize("tree", TREES)
@pytest.mark.quick_cases("nested-disk", "bare-device", "no_bytes-disk")
def test_odd_pytrees(tree, storage, tmp_path):
    assert_round_trip(TREES[tree], storage, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(
    "view, sampler",
    [
        (jaxbuf.Transitions(2, gamma=0.5, stack={"key": 2}), jaxbuf.Online(jaxbuf.Prioritized())),
        (jaxbuf.Episodes(3), jaxbuf.WithoutReplacement()),
        (jaxbuf.Slices(2, stride=2, cross_episodes=True), jaxbuf.Uniform(over="episodes")),
    ],
)
def test_x64_changes_no_batch(view, sampler):
    def run():
        buffer = jaxbuf.Buffer(CAPACITY, streams=2, view=view, sampler=sampler)
        steps = {
            "key": jax.random.wrap_key_data(noise("uint32", 2, 2)),
            "reward": np.arange(2 * WRITTEN, dtype=np.float32).reshape(-1, 2),
        }
        state = buffer.init(jax.tree.map(lambda x: x[0, 0], steps))
        state = buffer.extend(state, steps, terminated=steps["reward"] % 5 == 0, final=steps)
        state, batch = buffer.sample(buffer.truncate(state), key(), CAPACITY)
        state = buffer.update_priorities(state, batch.index, np.arange(CAPACITY))
        state, batch = buffer.sample(state, key(1), CAPACITY)
        goals = buffer.sample_future(state, key(), batch.index, gamma=0.5)[1]
        return [(x.dtype, bits(x)) for x in jax.tree.leaves((batch, goals))]

    narrow = run()
    with jax.enable_x64(True):
        assert run() == narrow
