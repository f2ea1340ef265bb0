"""The recipes of docs/how-to/action-chunks.md give what plain NumPy works out from the episodes."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbuf
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("lenient")

PAGE = (ROOT / "docs/how-to/action-chunks.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def from_the_page(*texts):
    """Runs the blocks that contain these texts, and returns the names that they leave."""
    page = types.SimpleNamespace(jax=jax, jnp=jnp, np=np, jaxbuf=jaxbuf)
    for text in texts:
        (block,) = (x for x in BLOCKS if text in x)
        exec(compile(block, "action-chunks.md", "exec"), vars(page))
    return page


def every_item(buffer, state):
    positions = np.arange(jax.device_get(buffer.num_items(state)))
    return jax.device_get(buffer.read(state, buffer.index(state, 0, positions))[1])


@pytest.mark.parametrize("capacity", [23, 40], ids=["wrapped", "whole"])
@pytest.mark.quick_cases("wrapped")
def test_q_chunkings_batches(capacity):
    horizon, discount = 4, 0.9
    lengths = [7, 5, 1, 6, 4, 7]  # The last episode is still running.
    count = sum(lengths)
    rng = np.random.default_rng(0)
    episode = np.repeat(np.arange(len(lengths)), lengths)
    ends = np.r_[np.diff(episode) > 0, False]
    terminated = ends & (episode % 2 == 1)
    row = np.arange(count) + episode  # Each finished episode also has a closing row.
    steps = {
        "obs": np.float32(row[:, None]),
        "action": rng.random((count, 2), np.float32),
        "reward": rng.random(count, np.float32),
        "mask": np.float32(~terminated & (np.arange(count) != 20)),
    }
    next_obs = steps["obs"] + 1
    page = from_the_page("def chunk_batch(")
    buffer = jaxbuf.Buffer(capacity, view=page.chunk_view(horizon))
    state = buffer.init(jax.tree.map(lambda x: x[0], steps))
    flags = {"terminated": terminated, "truncated": ends & ~terminated}
    state = buffer.extend(state, steps, **flags, final={"obs": next_obs})

    recipe = jax.jit(functools.partial(page.chunk_batch, discount=discount))
    batch = jax.device_get(recipe(jax.device_put(every_item(buffer, state))))

    starts = [t for t in range(count - horizon) if row[t] > row[-1] - capacity]
    np.testing.assert_array_equal(batch["observations"], steps["obs"][starts])
    for item, t in enumerate(starts):
        total, mask = 0.0, 1.0
        for i in range(horizon):
            valid = episode[t + i] == episode[t]
            assert batch["valid"][item, i] == valid
            if valid:
                total += discount**i * steps["reward"][t + i]
                mask = min(mask, steps["mask"][t + i])
                np.testing.assert_array_equal(batch["actions"][item, i], steps["action"][t + i])
            assert batch["rewards"][item, i] == pytest.approx(total, rel=1e-5)
            assert batch["masks"][item, i] == mask
        if valid:
            assert batch["next_observations"][item, -1] == next_obs[t + horizon - 1]


def padded_windows(episodes, before=1, after=7, horizon=16):
    """Returns diffusion policy's windows: every run of `horizon` steps of each padded episode."""
    windows = []
    for episode in episodes:
        length = len(episode["action"])
        steps = np.pad(np.arange(length), (before, after), mode="edge")
        runs = (steps[i : i + horizon] for i in range(len(steps) - horizon + 1))
        windows += [{name: leaf[run] for name, leaf in episode.items()} for run in runs]
    return windows


def check_windows(page, buffer, state, expected):
    batch = every_item(buffer, state)
    usable = page.is_usable(batch)
    assert not usable.all()
    for name, length in {"image": 2, "state": 2, "action": 16}.items():
        np.testing.assert_array_equal(
            batch.data[name][usable], [x[name][:length] for x in expected]
        )


@pytest.fixture
def diffusion():
    return from_the_page("def is_usable(", "held_out, kept =", "def action_limits(")


def test_diffusion_policys_windows_split_and_limits(diffusion):
    page = diffusion
    assert sorted([*page.kept, *page.held_out]) == list(range(len(page.demonstrations)))
    kept, held_out = (
        [page.demonstrations[i] for i in sorted(x)] for x in (page.kept, page.held_out)
    )
    check_windows(page, page.buffer, page.training, padded_windows(kept))
    check_windows(page, page.buffer, page.validation, padded_windows(held_out))
    actions = np.concatenate([x["action"] for x in kept])
    np.testing.assert_array_equal([page.low, page.high], [actions.min(0), actions.max(0)])


@pytest.mark.full
def test_diffusion_policys_windows_on_a_wrapped_ring_with_closing_rows(diffusion):
    page = diffusion
    episodes = page.demonstrations
    lost = 5  # Of the third episode's steps. The step after them has lost its previous image.
    buffer = jaxbuf.Buffer(sum(len(x["action"]) + 1 for x in episodes[2:]) - lost, view=page.view)
    steps = jax.tree.map(lambda *x: np.concatenate(x), *episodes)
    ends = np.concatenate([np.arange(len(x["action"]))[::-1] == 0 for x in episodes])
    state = buffer.init(jax.tree.map(lambda x: x[0], steps))
    state = buffer.extend(state, steps, truncated=ends, final={"state": steps["state"]})

    check_windows(page, buffer, state, padded_windows(episodes[2:])[lost + 1 :])
    actions = np.concatenate([x["action"] for x in episodes[2:]])[lost:]
    limits = page.action_limits(buffer, state)
    np.testing.assert_array_equal(limits, [actions.min(0), actions.max(0)])


def test_a_crop_moves_all_frames_of_an_item_alike():
    crop = jax.jit(from_the_page("def random_crop(").random_crop)
    images = np.random.default_rng(0).integers(0, 256, (1000, 2, 9, 8, 3), np.uint8)
    key = jax.random.key(0)
    cropped = jax.device_get(crop(key, jax.device_put(images)))

    padded = np.pad(images, [(0, 0), (0, 0), (3, 3), (3, 3), (0, 0)], mode="edge")
    candidates = (padded[:, :, y : y + 9, x : x + 8] for y, x in np.ndindex(7, 7))
    matches = np.array([(x == cropped).all(axis=(1, 2, 3, 4)) for x in candidates])
    assert (matches.sum(axis=0) == 1).all()
    assert stats.chisquare(matches.sum(axis=1)).pvalue > 1e-3

    single_frames = jax.device_get(crop(key, jax.device_put(images[:, 1])))
    np.testing.assert_array_equal(single_frames, cropped[:, 1])
