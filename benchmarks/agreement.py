"""Compares jaxbuf's samplers with TorchRL's on the same data. It needs the `peers` extra.

Run it with `python benchmarks/agreement.py`. It prints a table, and fails where the two disagree.
"""

import sys

import jax
import numpy as np
import scipy.stats
import torch
import torchrl
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, SliceSampler

import jaxbuf

DRAWS = 400_000
ALPHA, BETA, EPS = 0.6, 0.4, 1e-6
EPISODES, LENGTH = [12, 3, 4, 30, 9, 5, 21], 4

Result = tuple[str, str, bool]


def same_frequencies(name: str, ours: np.ndarray, theirs: np.ndarray) -> list[Result]:
    """A chi-square test that two samples come from one distribution, and their values."""
    size = max(ours.max(), theirs.max()) + 1
    counts = np.stack([np.bincount(x, minlength=size) for x in (ours, theirs)])
    p = scipy.stats.chi2_contingency(counts[:, counts.any(0)]).pvalue
    seen = (counts > 0).sum(1)
    text = f"{seen[0]} and {seen[1]} different values; chi-square p = {p:.2f}"
    return [(name, text, p > 1e-3 and np.array_equal(*(counts > 0)))]


def close(name: str, ours: np.ndarray, theirs: np.ndarray) -> list[Result]:
    worst = np.abs(ours / theirs - 1).max()
    return [(name, f"largest relative difference {worst:.1e}", worst < 1e-5)]


def prioritized() -> list[Result]:
    """100 items with priorities over four decades, then 20 new ones with the default."""
    old, count = 100, 120
    priorities = np.float32(10 ** np.random.default_rng(0).uniform(-2, 2, old))

    sampler = PrioritizedSampler(count, ALPHA, BETA, EPS)
    peer = ReplayBuffer(storage=LazyTensorStorage(count), sampler=sampler)
    peer.update_priority(peer.extend(torch.arange(old)), torch.from_numpy(priorities))
    peer.extend(torch.arange(old, count))
    theirs, info = peer.sample(DRAWS, return_info=True)
    # TorchRL does not report probabilities, but its weights are proportional to their -beta power.
    weight = np.zeros(count)
    weight[theirs.numpy()] = info["priority_weight"].numpy()
    probability = weight ** (-1 / BETA) / np.sum(weight ** (-1 / BETA))

    buffer = jaxbuf.Buffer(count, sampler=jaxbuf.Prioritized(ALPHA, eps=EPS))
    state = buffer.extend(buffer.init(0), np.arange(old))
    state, batch = buffer.sample(state, jax.random.key(0), 2 * old)
    state = buffer.update_priorities(state, batch.index, priorities[batch.data])
    state = buffer.extend(state, np.arange(old, count))
    # Batches of one are not stratified, so their draws are independent, as TorchRL's are.
    single = buffer.sample(state, jax.random.key(1), (DRAWS, 1))[1]
    batch = buffer.sample(state, jax.random.key(2), (100, 256))[1]
    peer_weight = weight[batch.data]
    return [
        *close(
            "Prioritized: probabilities", np.asarray(batch.probability), probability[batch.data]
        ),
        *close(
            "Prioritized: weights, each batch scaled to a largest of 1",
            np.asarray(batch.weights(BETA)),
            peer_weight / peer_weight.max(1, keepdims=True),
        ),
        *same_frequencies("Prioritized: frequencies", np.ravel(single.data), theirs.numpy()),
    ]


def slices(capacity: int, name: str) -> list[Result]:
    numbers = np.arange(sum(EPISODES))
    episode = np.repeat(np.arange(len(EPISODES)), EPISODES)

    sampler = SliceSampler(slice_len=LENGTH, traj_key="episode")
    peer = ReplayBuffer(storage=LazyTensorStorage(capacity), sampler=sampler)
    steps = {"number": torch.from_numpy(numbers), "episode": torch.from_numpy(episode)}
    for piece in TensorDict(steps, [len(numbers)]).split(7):
        peer.extend(piece)
    theirs = peer.sample(DRAWS * LENGTH)["number"].reshape(DRAWS, LENGTH)[:, 0].numpy()

    buffer = jaxbuf.Buffer(
        capacity, view=jaxbuf.Slices(LENGTH), sampler=jaxbuf.Uniform(over="episodes")
    )
    ends = np.isin(numbers + 1, np.cumsum(EPISODES))
    state = buffer.extend(buffer.init(0), numbers, terminated=ends)
    ours = np.asarray(buffer.sample(state, jax.random.key(0), DRAWS)[1].data[:, 0])
    return same_frequencies(name, ours, theirs)


def main() -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    results = [
        *prioritized(),
        *slices(100, "Slices: starts, ring not full"),
        *slices(60, "Slices: starts, ring wrapped"),
    ]
    print(f"TorchRL {torchrl.__version__}, JAX {jax.__version__}, {DRAWS:,} draws each\n")
    print("| Compared | Result | Agrees |\n| --- | --- | --- |")
    for name, text, agrees in results:
        print(f"| {name} | {text} | {'yes' if agrees else 'NO'} |")
    sys.exit(not all(agrees for *_, agrees in results))


if __name__ == "__main__":
    main()
