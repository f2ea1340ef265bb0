"""Each recipe of docs/how-to/recipes.md runs as it stands, and gives what the page says."""

import collections
import re
import shutil

import jax
import numpy as np
import pytest
from scipy import stats

import jaxbuf
from tests.support import ROOT

_INTRO, *_SECTIONS = (ROOT / "docs" / "how-to" / "recipes.md").read_text().split("\n## ")
RECIPES = {re.sub(r"\W", "_", x.partition("\n")[0].lower()): x for x in _SECTIONS}


class Page:
    """The names that the page's blocks define, and plain NumPy answers about its steps."""

    def run(self, text):
        for block in re.findall(r"^```py(?:thon)?\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            exec(compile(block, "recipes.md", "exec"), vars(self))

    def places(self, steps):
        """Returns the time and the stream of some steps, known by their observations."""
        known = {x.tobytes(): divmod(i, 4) for i, x in enumerate(self.obs.reshape(-1, 3))}
        return np.array([known[x.tobytes()] for x in np.reshape(steps["obs"], (-1, 3))]).T

    def ends(self, stream):
        """Returns the times that follow the last steps of a stream's episodes."""
        return np.flatnonzero((self.terminated | self.truncated)[:, stream]) + 1

    def left(self, time, stream):
        """Returns the steps from this one to its episode's end, or to the newest stored row."""
        return min([x for x in self.ends(stream) if x > time], default=199) - time

    def finished(self):
        """Returns the stream and the times of each finished episode."""
        bounds = ((s, [0, *self.ends(s)]) for s in range(4))
        return [(s, x[i], x[i + 1]) for s, x in bounds for i in range(len(x) - 1)]

    def counts(self):
        """Returns each stream's items: all steps but the last 10 of a running episode."""
        return np.array([max(self.ends(s)[-1], 190) for s in range(4)])

    def ages(self, batch):
        assert batch.mask.all()
        time, stream = self.places(batch.data.first)
        return self.counts()[stream] - 1 - time, stream

    def target_of(self, time, stream, n, rewards, value):
        k = min(n, self.left(time, stream))
        later = 0 if self.terminated[time + k - 1, stream] else value(self.obs[time + k, stream])
        return rewards[time : time + k, stream] @ 0.99 ** np.arange(k) + 0.99**k * later


@pytest.fixture
def page(request, tmp_path, monkeypatch, lenient):
    """The page after its first block, and the recipe that the test is named for."""
    monkeypatch.chdir(tmp_path)
    (page := Page()).run(_INTRO + RECIPES[request.node.name.removeprefix("test_")])
    return page


@pytest.fixture
def pyplot():
    pytest.importorskip("matplotlib").use("agg")
    yield (pyplot := pytest.importorskip("matplotlib.pyplot"))
    pyplot.close("all")


@pytest.fixture
def minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    pytest.importorskip("h5py")
    return pytest.importorskip("minari", minversion="0.5.4")


def assert_drawn_from(drawn, chances):
    found = np.bincount(drawn, minlength=len(chances))
    assert stats.chisquare(found, chances / chances.sum() * len(drawn)).pvalue > 1e-4


def test_every_recipe_has_a_test():
    assert [name for name in RECIPES if f"test_{name}" not in globals()] == []


def test_statistics_for_normalising(page):
    obs = page.obs[:-1].reshape(-1, 3).astype(np.float64)
    np.testing.assert_allclose([page.mean, page.std], [obs.mean(0), obs.std(0)])


def test_the_last_episode_as_a_plot(pyplot, page, tmp_path):
    begin, end = page.ends(0)[-2:]
    drawn = np.transpose([line.get_ydata() for line in pyplot.gca().lines])
    np.testing.assert_array_equal(drawn, page.obs[begin : end + 1, 0])
    assert pyplot.gca().get_title() == f"Return {page.reward[begin:end, 0].sum():.1f}"
    assert (tmp_path / "episode.png").stat().st_size


def test_learned_rewards(page):
    learned = np.tanh(page.obs @ np.asarray(page.params))
    _, batch = page.buffer.sample(page.state, page.key, 256)
    places = page.places(batch.data.first).T
    wanted = [page.target_of(*x, 10, learned, lambda _: 0) for x in places]
    np.testing.assert_allclose(batch.data.reward, wanted, atol=1e-4)


def test_one_step_and_n_step_targets(page):
    places = page.places(page.long.data.first).T
    for batch, n in ((page.short, 1), (page.long, 10)):
        wanted = [page.target_of(*x, n, page.reward, np.sum) for x in places]
        np.testing.assert_allclose(page.target(batch, lambda x: x.sum(1)), wanted, atol=1e-4)


def test_a_short_sequence_beside_a_transition(page):
    actions, future, valid = map(np.asarray, (page.actions, page.future, page.valid))
    assert not valid.all()
    for i, (time, stream) in enumerate(page.places(page.batch.data.first).T):
        k = min(5, page.left(time, stream))
        assert valid[i].tolist() == [True] * k + [False] * (5 - k)
        np.testing.assert_array_equal(future[i, :k], page.obs[time + 1 : time + 1 + k, stream])
        np.testing.assert_array_equal(actions[i, :k], page.action[time : time + k, stream])


def test_goals_with_their_distance(page):
    (time, stream), distance = page.places(page.batch.data.first), np.asarray(page.distance)
    assert page.goals.final.any()
    np.testing.assert_array_equal(page.goals.data["obs"], page.obs[time + distance, stream])
    assert all(1 <= d <= page.left(t, s) for d, t, s in zip(distance, time, stream, strict=True))


def test_a_recency_sampler(page):
    wanted = [max(1000 * 0.997 ** (k * 1000 / 20), 100) // 4 for k in range(20)]
    np.testing.assert_allclose(page.windows, wanted, atol=1)
    assert (page.ere_windows(20, progress=1.0, smallest=100) == 250).all()

    age, stream = (x.reshape(20, -1) for x in page.ages(page.batches))
    reach = np.minimum(np.asarray(page.windows)[:, None], page.counts()[stream])
    assert (age < reach).all() and (age.max(1) > 0.9 * reach.max(1)).all()
    narrow = np.asarray(page.windows) == 25
    assert_drawn_from((stream * 25 + age)[narrow].ravel(), np.ones(100))


def test_a_mixture_of_samplers(page):
    buffer, counts = page.buffer, page.counts()
    state = buffer.update_priorities(page.state, buffer.index(page.state, 2, np.arange(20)), 50.0)
    _, batch = jax.jit(lambda x: page.mixture(x, page.key, 0.5, 0.3, 0.2, 50_000))(state)
    age, stream = page.ages(batch)

    masses, others = [np.ones(count) for count in counts], []
    masses[2][-20:] = 50**buffer.sampler.alpha
    recency = 1 / np.arange(1, 1001)
    for count in counts:
        scaled = np.bincount(np.arange(1000) * count // 1000, recency / recency.sum())
        others.append((0.5 / count + 0.2 * scaled) / 4)
    mass = np.concatenate(masses)
    item = (counts.cumsum() - counts)[stream] + age
    assert_drawn_from(item, np.concatenate(others) + 0.3 * mass / mass.sum())


def test_reservoir_eviction(page):
    (rows,) = page.reservoir.iter_rows(page.kept)
    assert len(set(rows.data["id"])) == 100

    def kept(key):
        offers = ({"id": np.arange(300)}, np.arange(300), jax.random.split(key, 300))
        state = page.reservoir.init({"id": 0})
        state, _ = jax.lax.scan(lambda state, x: (page.offer(state, *x), None), state, offers)
        return page.reservoir.read(state, page.reservoir.index(state, 0, np.arange(100)))[1].data

    ids = jax.jit(jax.vmap(kept))(jax.random.split(page.key, 200))["id"]
    assert_drawn_from(np.ravel(ids), np.ones(300))


def test_keeping_the_best(page):
    (rows,), returns = page.elite.iter_rows(page.best), np.asarray(page.returns)
    assert sorted(rows.data["id"]) == sorted(returns.argsort()[-10:])
    np.testing.assert_array_equal(page.scores, returns[rows.data["id"]])


def contents(buffer, state):
    """Counts the finished episodes by their observations, actions, rewards and ending."""
    return collections.Counter(
        (*(x.data[name].tobytes() for name in ("obs", "action", "reward")), x.terminated.any())
        for x in buffer.iter_episodes(state)
        if x.final[-1]
    )


@pytest.mark.filterwarnings("ignore:.* is (set to )?None:UserWarning")  # Minari's metadata.
def test_export_to_minari(minari, page):
    dataset = minari.load_dataset("walk/replay-v0")
    assert dataset.total_episodes == len(page.finished())
    assert dataset.total_steps == sum(end - begin for _, begin, end in page.finished())
    buffer = jaxbuf.Buffer(1000, view=page.view)
    state = jaxbuf.datasets.load_minari(buffer, dataset)
    assert contents(buffer, state) == contents(page.buffer, page.state)


def test_resuming_larger(page, tmp_path):
    shutil.rmtree(tmp_path / "checkpoint")  # Once more, with a priority that stands out.
    page.state = page.buffer.update_priorities(page.state, page.buffer.index(page.state, 2, 7), 1e4)
    page.run(RECIPES["resuming_larger"])
    larger, state = page.larger, page.resumed
    assert contents(larger, state) == contents(page.buffer, page.state)
    sizes = larger.size(state, per_stream=True)
    assert sizes.shape == (8,) and sizes.all() and sizes.sum() == page.buffer.size(page.state)
    assert all((x.terminated | x.truncated).sum() == 1 for x in larger.iter_episodes(state))

    _, batch = larger.sample(state, page.key, 256)
    favoured = (page.places(batch.data.first).T == (7, 2)).all(1)
    ratio = batch.probability[favoured][0] / batch.probability[~favoured]
    # The newest steps of open episodes start items only now, and so get the highest priority.
    new = (page.places(batch.data.first)[0] >= 190)[~favoured] & np.isclose(ratio, 1)
    np.testing.assert_allclose(ratio[~new], 1e4**larger.sampler.alpha, rtol=1e-4)
    assert (~new).sum() > 10
