"""Steps that hold their own number, and checks of frequencies, for tests with known answers."""

import jax
import numpy as np
import scipy.stats

EXAMPLE = {"number": np.int32(0), "reward": np.float32(0)}
PIECE = 16


def key(seed=0):
    """A legacy key, which takes no compiling."""
    return np.array([0, seed], np.uint32)


def steps(numbers):
    numbers = np.asarray(numbers, np.int32)
    return {"number": numbers, "reward": np.ones(numbers.shape, np.float32)}


def write(buffer, state, numbers, terminated=(), truncated=(), final=False):
    """Appends to one stream, or to a new state for None. The flags list step numbers.

    A closing row holds its step's number plus 100. All writes have one shape, to compile once.
    """
    state = buffer.init(EXAMPLE) if state is None else state
    for begin in range(0, len(numbers), PIECE):
        some = numbers[begin : begin + PIECE]
        padded = np.resize(some, PIECE).astype(np.int32)
        state = buffer.extend(
            state,
            steps(padded),
            terminated=np.isin(padded, terminated),
            truncated=np.isin(padded, truncated),
            final={"number": padded + 100} if final else None,
            mask=np.arange(PIECE) < len(some),
        )
    return state


def draw(buffer, state, size=4096, seed=0):
    """One batch, as NumPy arrays."""
    return jax.device_get(buffer.sample(state, key(seed), size)[1])


def distinct(values):
    """The different rows of an array, in order, as lists."""
    return np.unique(values, axis=0).tolist()


def rows(batch, which):
    """Some rows of a batch's index."""
    return jax.tree.map(lambda x: np.asarray(x)[which], batch.index)


def assert_frequencies(drawn, chances):
    """A chi-square test of `drawn` against a dict of chances, or of weights in proportion.

    It also asserts that there are enough draws to expose a 10% bias in the rarest value.
    """
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == sorted(chances)
    expected = np.array([chances[value] for value in sorted(chances)], np.float64)
    expected *= counts.sum() / expected.sum()
    assert scipy.stats.chisquare(counts, expected).pvalue > 1e-4
    biased = expected * np.where(np.arange(len(expected)) == expected.argmin(), 1.1, 1)
    biased *= expected.sum() / biased.sum()
    assert scipy.stats.chisquare(biased, expected).pvalue < 1e-6, "too few draws"
