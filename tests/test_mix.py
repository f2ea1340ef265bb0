"""`jaxbuf.mix`."""

import jax
import numpy as np
import pytest

import jaxbuf


def rows(source, count):
    number = 100 * source + np.arange(count, dtype=np.int32)
    return {"n": number, "obs": np.stack([number, -number], -1)}


@pytest.mark.parametrize(
    ("counts", "blocks"), [((8, 8), 8), ((12, 4, 8), 4), ((3, 5), 1), ((4, 0), 4), ((0, 0), 1)]
)
def test_every_aligned_block_has_the_same_proportions(counts, blocks):
    mixed = jax.device_get(jax.jit(jaxbuf.mix)([rows(*x) for x in enumerate(counts)]))
    np.testing.assert_array_equal(mixed["obs"][:, 1], -mixed["n"])
    for source, count in enumerate(counts):
        own = mixed["n"] // 100 == source
        np.testing.assert_array_equal(mixed["n"][own], rows(source, count)["n"])
        assert [block.sum() for block in np.split(own, blocks)] == [count // blocks] * blocks


def test_takes_the_fields_of_batches_but_no_batch():
    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(4))
    replay.add(1.0)
    batch = replay.sample(2)
    data, mask = jaxbuf.mix([(batch.data, batch.mask), (np.zeros(2), np.zeros(2, bool))])
    assert data.tolist() == mask.tolist() == [1, 0, 1, 0]
    for tree in (batch, {"inside": batch}, (batch.data, batch.index)):
        with pytest.raises(TypeError, match="belongs to one buffer"):
            jaxbuf.mix([tree, tree])


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        ([], "got an empty one"),
        (rows(0, 2), "got dict"),
        ([rows(0, 2), {"n": np.zeros(2)}], "one structure"),
        ([rows(0, 2), rows(1, 2) | {"obs": np.zeros((3, 2), int)}], "'obs' of tree 1 has shape"),
        ([rows(0, 2), rows(1, 2) | {"n": np.zeros(2)}], "'n' of tree 1 has rows of float32"),
        ([1.0, 2.0], "leading axis"),
    ],
)
def test_bad_trees(trees, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxbuf.mix(trees)
