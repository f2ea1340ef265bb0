"""`load_episodes`, and the recipes of the page on robot data, which are run as they stand."""

import collections
import contextlib
import re
import subprocess
import types
import weakref

import jax
import numpy as np
import pytest

import jaxbuf
from jaxbuf import Buffer
from jaxbuf.datasets import _source_leaves, load_episodes
from tests.datasets import rows
from tests.datasets.rows import LENGTHS, ONE, STEPS, TWO, episode, everything, stored
from tests.support import ROOT, disk_rig, transfers

STEP = {"obs": 900.0, "action": 1, "reward": 0.5}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    rows.shrink(monkeypatch)


def make(number, length, **changes):
    """One of the numbered episodes, with its final observation. None drops a leaf."""
    t = np.arange(length)
    leaves = {"obs": 100.0 * number + np.arange(length + 1), "action": t + 1, "reward": t + 0.5}
    return {key: x for key, x in (leaves | changes).items() if x is not None}


def numbered():
    return [make(number, length) for number, length in enumerate(LENGTHS)]


def is_even(x):
    return np.asarray(jax.device_get(x["obs"]))[0] % 200 == 0


def load(buffer, source, state=None, **options):
    return load_episodes(buffer, source, state, **{"final": "obs", "terminated": is_even} | options)


both_sources = pytest.mark.parametrize("kind", [list, iter])


@both_sources
@pytest.mark.parametrize("buffer", [ONE, TWO, STEPS])
def test_final_leaves_make_closing_rows(buffer, kind):
    assert stored(buffer, load(buffer, kind(numbered()))) == everything(closing=buffer is not STEPS)


@pytest.mark.parametrize(
    ("options", "ends"), [({}, False), ({"terminated": True}, True)], ids=["default", "terminated"]
)
def test_without_final_every_row_is_a_step(options, ends):
    source = (x | {"obs": x["obs"][:-1]} for x in numbered())
    state = load_episodes(ONE, source, **options)
    assert stored(ONE, state) == everything(terminated=ends, closing=False)


def test_every_leaf_may_be_final():
    source = [make(1, 2, action=np.array([1, 2, 7]), reward=np.array([0.5, 1.5, 8]))]
    state = load(ONE, source, final=["obs", "action", "reward"])
    assert stored(ONE, state) == [[*episode(1, 2, closing=False), (102, 7, 8, "final")]]


def test_structure_dtypes_and_keys_are_stored_as_they_are():
    Step = collections.namedtuple("Step", ["obs", "parts", "key"])
    keys = jax.random.split(jax.random.key(0), 5)
    obs = {"image": np.arange(12, dtype=np.uint8).reshape(6, 2), "on": np.ones(5, bool)}
    parts = [np.arange(5, dtype=">i2"), jax.numpy.arange(5, dtype="bfloat16")]
    with jax.transfer_guard("disallow"):
        state = load_episodes(ONE, iter([Step(obs, parts, keys)]), final=[("obs", "image")])
    (found,) = (x.data for x in ONE.iter_episodes(state))
    assert isinstance(found, Step) and found.obs["on"].tolist() == [True] * 5 + [False]
    np.testing.assert_array_equal(found.obs["image"], obs["image"], strict=True)
    assert [(x.dtype.name, x.tolist()) for x in found.parts] == [
        (name, [0, 1, 2, 3, 4, 0]) for name in ("int16", "bfloat16")
    ]
    np.testing.assert_array_equal(jax.random.key_data(found.key)[:5], jax.random.key_data(keys))


class Tensor:
    """All that it offers is `__array__`, which shares its memory."""

    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array


@both_sources
@pytest.mark.parametrize("convert", [Tensor, np.ndarray.tolist, jax.device_put])
def test_other_kinds_of_array(convert, kind):
    source = [{key: convert(leaf) for key, leaf in x.items()} for x in numbered()]
    with transfers.guarded():
        state = load(TWO, kind(source))
    assert stored(TWO, state) == everything()


def test_a_generator_may_reuse_its_arrays():
    def source():
        shared = make(0, 11)
        for x in numbered():
            for key, leaf in x.items():
                shared[key][: len(leaf)] = leaf
            yield {key: Tensor(shared[key][: len(leaf)]) for key, leaf in x.items()}

    assert stored(TWO, load(TWO, source())) == everything()


def test_a_generator_may_close_each_file(tmp_path):
    h5py = pytest.importorskip("h5py")

    def source():
        for x in numbered():
            with h5py.File(tmp_path / "episode.h5", "w") as file:
                file.update(x)
                file.attrs["success"] = is_even(x)
                yield file

    state = load(TWO, source(), terminated=lambda file: file.attrs["success"])
    assert stored(TWO, state) == everything()


def test_groups_of_zarr_and_a_damaged_one(tmp_path):
    zarr = pytest.importorskip("zarr")
    groups = [zarr.open_group(tmp_path / str(i), mode="w") for i in range(2)]
    for group, x in zip(groups, numbered(), strict=False):
        for key, leaf in x.items():
            group[key] = leaf
    assert stored(ONE, load(ONE, groups)) == everything()[:2]
    with pytest.raises(TypeError, match=r"got a Group with keys.*\[source\]"):
        load(ONE, groups[0])
    for file in (tmp_path / "1/action").rglob("0"):
        file.write_bytes(b"damaged")
    with pytest.raises(ValueError, match="Episode 1 is damaged: the leaf 'action' cannot be read"):
        load(ONE, groups)


class Unread:
    """Like an array in a file. It records how many rows each read asks for."""

    def __init__(self, array, error=None):
        self.shape, self.dtype, self.reads = array.shape, array.dtype, []
        self._array, self._error = array, error

    def __getitem__(self, which):
        if self._error:
            raise self._error
        self.reads.append(len(self._array[which]))
        return self._array[which]


def test_the_arrays_of_a_list_are_read_in_parts():
    action = Unread(np.arange(1, 41))
    assert stored(ONE, load(ONE, [make(0, 40, action=action)])) == [episode(0, 40)]
    assert max(action.reads) == 4 and sum(action.reads) < 45


def test_a_failing_disk_is_not_called_damage():
    action = Unread(np.arange(3), OSError(5, "Input/output error"))
    with pytest.raises(OSError, match="Episode 0 could not be read"):
        load(ONE, [make(0, 3, action=action)])


@both_sources
def test_a_transform_may_work_in_place(kind):
    def transform(steps):
        steps["obs"] += 200
        return steps

    source = [make(0, 9)]
    assert stored(ONE, load(ONE, kind(source), transform=transform)) == [episode(2, 9)]
    assert source[0]["obs"][0] == 0


@both_sources
def test_empty_episodes_are_skipped_but_counted(kind):
    nothing = {"obs": [], "action": [], "reward": []}
    source = [nothing, make(7, 0), make(0, 3), [], make(1, 1)]
    assert stored(ONE, load(ONE, kind(source))) == everything()[:2]
    assert stored(ONE, load(ONE, kind(source), episodes=[1, 4])) == [episode(1, 1)]
    with pytest.raises(ValueError, match="has no steps"):
        load(ONE, kind(source[:2]))
    assert stored(ONE, load(ONE, kind([]), load(ONE, numbered()))) == everything()


@both_sources
@pytest.mark.parametrize(
    "text", [["go"] * 3, np.array([b"go"] * 3), np.array([b"go"] * 3, object), "go"]
)
def test_text_is_refused_by_leaf_and_episode(text, kind):
    source = [make(0, 0), make(1, 3, info={"task": text})]
    for transform in (None, lambda steps: steps):
        with pytest.raises(
            TypeError, match=r"^Episode 1 has the leaf 'info/task', which holds text"
        ):
            load(ONE, kind(source), transform=transform)


def test_a_transform_may_encode_text_and_even_out_shapes():
    def transform(steps):
        action = np.array([len(word) for word in steps["action"]])
        return steps | {"action": action, "reward": steps["reward"][:, 0]}

    source = [
        make(i, 2, action=np.array([b"a", b"bc"], object), reward=np.full((2, i + 1), 0.5))
        for i in range(2)
    ]
    found = stored(ONE, load(ONE, source, transform=transform))
    assert found[1] == [(100, 1, 0.5, ""), (101, 2, 0.5, "truncated"), (102, 2, 0, "final")]


RAGGED = np.array([np.zeros(1), np.zeros(2)], object)


@both_sources
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (
            make(1, 2, reward=np.zeros(3)),
            ValueError,
            r"\(2,\) in 'action', but shape \(3,\) in 'rew",
        ),
        (make(1, 2, obs=np.zeros(2)), ValueError, r"\(2,\) in 'obs', which `final` names"),
        (make(1, 2, action=np.zeros(0)), ValueError, r"\(0,\) in 'action'"),
        (make(1, 2, action=[[1], [1, 2]]), ValueError, "'action', whose rows differ in shape"),
        (make(1, 2, action=RAGGED), TypeError, "'action', which holds a separate array"),
        (make(1, 2, action=[None, None]), ValueError, "lacks the leaf 'action'"),
        (make(1, 2, action=np.zeros((2, 3))), ValueError, r"\(3,\) in the leaf 'action', but epis"),
        (make(1, 2, more=np.zeros(2)), ValueError, "the leaf 'more', which episode 0 lacks"),
        (make(1, 2, obs=None), ValueError, "lacks 'obs', which `final` names"),
        (make(1, 2, success=True), ValueError, "'success', which is a single number"),
        ([STEP, STEP], ValueError, "Stack a list of steps"),
        (None, ValueError, "has no arrays"),
        ("demo_1", TypeError, "is 'demo_1'. An episode must be"),
    ],
)
def test_a_bad_episode_is_named(bad, error, message, kind):
    state = ONE.init(STEP)
    with pytest.raises(error, match=f"^Episode 1 .*{message}"):
        load(ONE, kind([make(0, 11), bad]), state)
    assert ONE.size(state) == 0


def test_a_dtype_that_would_lose_values_is_refused():
    with pytest.raises(TypeError, match="'action' is float64") as raised:
        load(ONE, [make(0, 3), make(1, 2, action=np.array([0.5, 1.5]))])
    assert "Episode 1 could not be stored." in raised.value.__notes__


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (make(0, 3), {}, TypeError, r"pass \[source\]"),
        ("data.zarr", {}, TypeError, "Open the data"),
        (numbered, {}, TypeError, "Call the function"),
        (numbered(), {"terminated": "done"}, TypeError, "True, False or a function"),
        (numbered(), {"terminated": lambda x: x["action"] > 2}, ValueError, "one bool.*episode 0"),
        (numbered(), {"terminated": lambda x: None}, ValueError, "returned None"),
        (numbered(), {"terminated": lambda x: x["done"]}, KeyError, "this error for episode 0"),
        (numbered(), {"final": True}, TypeError, "`final` lists leaves"),
        (numbered(), {"final": ()}, ValueError, "those that `final` names need one more"),
    ],
)
def test_bad_arguments(source, options, error, message):
    with pytest.raises(error, match=message):
        load(ONE, source, **options)


def test_a_list_that_does_not_fit_writes_nothing():
    state = load(TWO, [make(0, 3)])
    with pytest.raises(ValueError, match="its 72 steps take 80 rows"):
        load(TWO, [make(1, 9)] * 8, state)
    with pytest.raises(ValueError, match=r"(?s)31 rows must go to one stream.*Episode 1 could not"):
        load(TWO, [make(1, 9), make(2, 30)], state)
    assert stored(TWO, state) == [episode(0, 3)]


def test_a_generator_that_does_not_fit():
    def source():
        return (make(i, 9) for i in range(8))

    with pytest.raises(ValueError, match=r"(?s)does not fit.*Episode 6 could not be stored"):
        load(ONE, source())
    assert stored(ONE, load(ONE, source(), overwrite=True)) == [episode(i, 9) for i in range(2, 8)]


def failing():
    yield from (make(0, 11), make(1, 11))
    raise KeyError("The source's own.")


def test_a_source_that_raises_leaves_an_empty_state_empty():
    state = ONE.init(STEP)
    with pytest.raises(KeyError, match=r"(?s)source's own.*episode 2.*is unchanged"):
        load(ONE, failing(), state)
    assert stored(ONE, load(ONE, numbered(), state)) == everything()


def test_a_source_that_raises_loses_none_of_a_states_steps():
    state = ONE.add(ONE.init(STEP), STEP, terminated=False)
    with pytest.raises(KeyError, match="has gained the steps loaded so far"):
        load(ONE, failing(), state)
    state = load(ONE, [make(4, 2)], state)
    assert stored(ONE, state) == [
        episode(0, 8, terminated=False, closing=False),  # Two pieces had been written.
        episode(4, 2),
        episode(9, 1, closing=False),
    ]


def test_a_source_that_raises_leaves_no_files(tmp_path):
    buffer = Buffer(600, view=ONE.view, storage=jaxbuf.Disk(tmp_path, device_steps=0))

    def source():
        yield from (make(i, 90) for i in range(5))
        assert any(tmp_path.rglob("*.npy"))
        raise KeyError

    with pytest.raises(KeyError):
        load(buffer, source())
    assert not any(tmp_path.rglob("*.npy"))


@both_sources
def test_few_episodes_are_held_and_each_row_is_read_once(kind, monkeypatch):
    alive, most, read = weakref.WeakSet(), [], []

    class Watched(_source_leaves.SourceLeaf):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            alive.add(self)
            most.append(len(alive))

        def read(self, begin, end):
            read.append(end - begin)
            return super().read(begin, end)

    monkeypatch.setattr(_source_leaves, "SourceLeaf", Watched)
    lengths = [5 + i % 7 for i in range(100)]
    load(TWO, kind([make(0, n) for n in lengths]), overwrite=True)
    assert max(most) <= 3 * 8
    assert sum(read) == 3 * (sum(lengths) + len(lengths) + 2)  # The first row is also an example.


PAGE = (ROOT / "docs/how-to/robot-data.md").read_text()
BLOCKS = re.findall(r"^```py(?:thon)?\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def block(words):
    (found,) = (x for x in BLOCKS if words in x)
    return found


@pytest.fixture
def page(tmp_path, monkeypatch, lenient):
    """The page's namespace after its first block. `run` runs the block that has some words."""
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    page = types.ModuleType("page")
    page.run = lambda words: exec(block(words), vars(page))
    page.run("import jaxbuf")
    return page


def demonstrations(lengths=(3, 20, 5)):
    """Random episodes, in which `obs` has one more row than the other leaves."""
    rng = np.random.default_rng(0)
    return [
        {
            "obs": {
                "image": rng.integers(0, 256, (n + 1, 4, 4, 3), np.uint8),
                "state": rng.random((n + 1, 2), np.float32),
            },
            "action": rng.random((n, 2), np.float32),
            "reward": rng.random(n, np.float32),
        }
        for n in lengths
    ]


def padded(x):
    return np.concatenate([x, np.zeros_like(x[:1])])


def assert_holds(page, expected, terminated=(), closed=False):
    found = list(page.buffer.iter_episodes(page.state))
    assert len(found) == len(expected)
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        jax.tree.map(
            lambda x, y: np.testing.assert_array_equal(x, y, strict=True), ours.data, theirs
        )
        ends = ours.terminated if number in terminated else ours.truncated
        assert np.flatnonzero(ends).tolist() == [len(ends) - 1 - closed]
        assert ours.final.sum() == closed


def test_the_recipes_for_rlds(page):
    def as_rlds(x):
        steps = [
            {
                "observation": {key: leaf[t] for key, leaf in x["obs"].items()},
                "action": x["action"][t % len(x["action"])],  # The last one means nothing.
                "reward": x["reward"][t % len(x["reward"])],
                "is_terminal": x["done"][t],
                "language_instruction": b"lift the cup",
            }
            for t in range(len(x["done"]))
        ]
        return {"steps": types.SimpleNamespace(as_numpy_iterator=lambda: iter(steps))}

    demos = [x | {"done": np.arange(len(x["action"]) + 1) == 20} for x in demonstrations()]
    page.dataset = list(map(as_rlds, demos))
    page.run("def rlds_episodes")
    acted = ("action", "reward")
    assert_holds(page, [x | {k: np.concatenate([x[k], x[k][:1]]) for k in acted} for x in demos])
    page.run("for episode in rlds_episodes")
    expected = [x | {k: padded(x[k]) for k in acted} for x in demos]
    assert_holds(page, expected, terminated=[1], closed=True)


def test_the_recipes_for_robomimic(page):
    h5py = pytest.importorskip("h5py")
    demos = [x | {"done": np.arange(len(x["action"])) == 19} for x in demonstrations()]
    with h5py.File("image.hdf5", "w") as file:
        for number, x in zip((2, 9, 10), demos, strict=True):
            group = file.create_group(f"data/demo_{number}")
            group.update(actions=x["action"], rewards=x["reward"], dones=x["done"])
            for key, leaf in x["obs"].items():
                group.update({f"obs/{key}": leaf[:-1], f"next_obs/{key}": leaf[1:]})
        file["mask/train"] = np.array(["demo_10", "demo_2"], "S")
        split = re.search(r"`names = (.*?)`", PAGE)[1]
        assert list(eval(split, {"file": file})) == ["demo_10", "demo_2"]
    page.run("import h5py")
    steps = [jax.tree.map(lambda y, x=x: y[: len(x["action"])], x) for x in demos]
    assert_holds(page, [{k: x[k] for k in ("obs", "action", "reward")} for x in steps])
    page.run("def with_final_observation")
    expected = [x | {k: padded(x[k]) for k in ("action", "reward", "done")} for x in demos]
    assert_holds(page, expected, terminated=[1], closed=True)


def test_the_recipe_for_diffusion_policy(page):
    zarr = pytest.importorskip("zarr")
    demos = [{"obs": x["obs"], "action": padded(x["action"])} for x in demonstrations()]
    flat = jax.tree.map(lambda *x: np.concatenate(x), *demos)
    root = zarr.open_group("pusht_cchi_v7_replay.zarr", mode="w", zarr_format=2)
    root["data/img"] = flat["obs"]["image"].astype(np.float32)
    root["data/state"] = flat["obs"]["state"]
    root["data/action"] = flat["action"]
    root["meta/episode_ends"] = np.array([4, 25, 31])
    page.run("import zarr")
    assert_holds(page, demos)


def converted(page):
    """Runs the page's conversion on episodes in which every row differs from all others."""
    lengths = (100, 150, 200)
    numbers = np.split(np.arange(450), np.cumsum(lengths)[:-1])
    images = np.random.default_rng(0).integers(0, 256, (450, 8, 8, 3), np.uint8)
    page.source = ({"obs": images[x], "action": x.astype(np.float32)} for x in numbers)
    conversion = block("jaxbuf.save")
    exec(conversion[conversion.index("buffer = ") :], vars(page))
    first, last = (np.repeat([x[i] for x in numbers], lengths)[:, None] for i in (0, -1))

    def check(data, obs_offsets, actions):
        row = np.asarray(data["action"])[:, 0].astype(int)
        seen, done = (
            np.clip(row[:, None] + np.array(offsets), first[row], last[row])
            for offsets in (obs_offsets, range(actions))
        )
        np.testing.assert_array_equal(data["obs"], images[seen])
        np.testing.assert_array_equal(data["action"], done)
        assert len(set(row)) > 40

    return check


def test_a_converted_dataset_gives_its_own_windows_and_others(page, tmp_path):
    check = converted(page)
    assert not any(tmp_path.glob("scratch/**/*.npy"))
    page.run("jaxbuf.open")
    assert page.buffer.stats(page.state)["device_rows"] < 450
    check(page.batch.data, [-1, 0], 16)
    page.run("view=longer")
    check(page.batch.data, [-4, -2, 0], 50)


@pytest.mark.full
def test_two_processes_open_one_checkpoint_at_once(page, tmp_path):
    def contents():
        return {x: x.is_file() and x.read_bytes() for x in tmp_path.glob("converted/**/*")}

    check = converted(page)
    before = contents()
    script = [
        block("import jaxbuf"),
        block("jaxbuf.open"),
        "print('open', flush=True)\nname = input()\nnp.savez(name + '-own', **batch.data)\n",
        block("view=longer"),
        "np.savez(name + '-longer', **batch.data)",
    ]
    with contextlib.ExitStack() as stack:
        processes = {}
        for name in "ab":
            process = disk_rig.start("-c", "".join(script), stdin=subprocess.PIPE)
            processes[name] = stack.enter_context(process)
            stack.callback(process.kill)
        assert [x.stdout.readline() for x in processes.values()] == ["open\n"] * 2
        for name, process in processes.items():  # The second reads on after the first has closed.
            process.communicate(name + "\n", timeout=200)
            assert process.returncode == 0
    for name in processes:
        with np.load(f"{name}-own.npz") as own, np.load(f"{name}-longer.npz") as longer:
            check(own, [-1, 0], 16)
            check(longer, [-4, -2, 0], 50)
    assert contents() == before
