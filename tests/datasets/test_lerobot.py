"""`load_lerobot` gives each step its own frame, or else names the file that is at fault."""

import json
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxbuf import Buffer
from jaxbuf.datasets import _lerobot_tables, _lerobot_videos, _loader, load_lerobot
from tests.datasets.rows import peak_bytes
from tests.support import ROOT

av = pytest.importorskip("av")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
files = pytest.importorskip("tests.datasets.lerobot_files")
VIDEO, IMAGE, LENGTHS = files.VIDEO, files.IMAGE, files.LENGTHS

ONE = Buffer(60)
THREE = Buffer(60, streams=3)
DATA = {"v2.1": "data/chunk-001/episode_000002.parquet", "v3.0": "data/chunk-000/file-000.parquet"}
MOVIE = {
    "v2.1": f"videos/chunk-001/{VIDEO}/episode_000002.mp4",
    "v3.0": f"videos/{VIDEO}/chunk-000/file-000.mp4",
}
LISTING = {"v2.1": "meta/episodes.jsonl", "v3.0": "meta/episodes/chunk-000/file-001.parquet"}
both_layouts = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Makes episodes straddle the pieces that are written and the batches that are read."""
    monkeypatch.setattr(_loader, "_PIECE_STEPS", 4)
    monkeypatch.setattr(_lerobot_tables, "_BATCH_ROWS", 3)


@pytest.fixture
def decoded(monkeypatch):
    """The file and the time of each frame that is decoded."""
    frames = []
    advance = _lerobot_videos._Decoder._advance

    def recording(self):
        advance(self)
        if self._frame is not None:
            frames.append((self._file, self._frame.time))

    monkeypatch.setattr(_lerobot_videos._Decoder, "_advance", recording)
    return frames


def episodes_in(buffer, state):
    return sorted(buffer.iter_episodes(state), key=lambda x: x.data["index"][0])


def check(buffer, state, numbers=range(5)):
    """Compares the stored episodes with those that were written."""
    episodes = episodes_in(buffer, state)
    assert [len(x.truncated) for x in episodes] == [LENGTHS[number] for number in numbers]
    for number, episode in zip(numbers, episodes, strict=True):
        steps, index = episode.data, sum(LENGTHS[:number]) + np.arange(LENGTHS[number])
        assert steps.keys() == files.FEATURES.keys() - {"note"}
        assert steps[VIDEO].dtype == steps[IMAGE].dtype == np.uint8
        assert steps[VIDEO].shape == (len(index), 32, 64, 3)
        assert files.shown(steps[VIDEO]) == steps["index"].tolist() == index.tolist()
        np.testing.assert_allclose(steps[VIDEO][:, -4, 32].mean(0), [255, 0, 0], atol=30)
        assert np.array_equal(steps[IMAGE], [files.picture(255 - i) for i in index])
        assert np.array_equal(steps["action"], np.stack([index, -index], 1))
        assert np.array_equal(steps["action.grid"], np.add.outer(index, [[0, 1, 2], [3, 4, 5]]))
        assert np.array_equal(steps["next.reward"], index / 2)
        assert episode.truncated.tolist() == (index == index[-1]).tolist()
        assert not episode.terminated.any()


def refused(root, file, cause, error=ValueError, **options):
    with pytest.raises(error, match=cause) as caught:
        load_lerobot(ONE, root, **options)
    assert str(root / file) in str(caught.value)


def edit_info(root, **entries):
    file = root / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def edit_cell(file, column, row, value):
    table = pq.read_table(file)
    rows = table.to_pylist()
    rows[row][column] = value
    pq.write_table(pa.Table.from_pylist(rows, table.schema), file)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_each_step_gets_its_own_frame_which_is_decoded_once(tmp_path, version, decoded):
    check(ONE, load_lerobot(ONE, files.write(tmp_path, version)))
    assert len(decoded) == sum(LENGTHS)


@both_layouts
@pytest.mark.parametrize("decoders", [16, 1])
def test_streams_read_their_episodes_in_turn(tmp_path, version, decoders, decoded, monkeypatch):
    monkeypatch.setattr(_lerobot_videos, "_DECODERS", decoders)
    root = files.write(tmp_path, version, g="1")  # In LeRobot an episode starts with a key frame.
    check(THREE, load_lerobot(THREE, root))
    assert len(decoded) == sum(LENGTHS)


@pytest.mark.quick_cases("open-groups")
@pytest.mark.parametrize(
    "video",
    [
        pytest.param(
            {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}, id="open-groups"
        ),
        pytest.param({"g": "250"}, id="one-key-frame"),
        pytest.param({"codec": "libsvtav1", "g": "2"}, id="av1"),
        pytest.param({"codec": "libx265"}, id="hevc"),
    ],
)
def test_seeking_finds_the_exact_frame(tmp_path, video):
    root = files.write(tmp_path, per_file=5, **video)
    for numbers in ([1], [0, 2], [3], [1, 4]):
        check(ONE, load_lerobot(ONE, root, episodes=numbers), numbers)


def test_other_episodes_need_no_files(tmp_path):
    root = files.write(tmp_path, "v2.1")
    (root / DATA["v2.1"]).unlink()
    (root / MOVIE["v2.1"]).unlink()
    check(ONE, load_lerobot(ONE, root, episodes=[4, 0]), [0, 4])
    with pytest.raises(ValueError, match=r"`episodes` has 5, but .* has 5 episodes"):
        load_lerobot(ONE, root, episodes=[5])


def test_features_that_keys_leaves_out_are_not_decoded(tmp_path, monkeypatch):
    root = files.write(tmp_path)
    shutil.rmtree(root / "videos")
    edit_cell(root / DATA["v3.0"], IMAGE, 0, {"bytes": b"no image"})
    for module in ("av", "PIL"):
        monkeypatch.setitem(sys.modules, module, None)
    (rows,) = ONE.iter_rows(load_lerobot(ONE, root, keys=["action"]))
    assert rows.data.keys() == {"action"}
    assert rows.data["action"][:, 0].tolist() == list(range(sum(LENGTHS)))


def test_resize_evens_out_sizes_and_a_transform_sees_the_result(tmp_path):
    root = files.write(tmp_path, "v2.1")
    files.write_video(root / MOVIE["v2.1"], range(6, 17), height=48)
    refused(root, MOVIE["v2.1"], r"\(48, 64, 3\).*Pass resize")

    def joined(steps):
        return np.stack([steps[VIDEO], steps[IMAGE]], 1)

    (rows,) = ONE.iter_rows(load_lerobot(ONE, root, resize=(12, 32), transform=joined))
    assert rows.data.shape == (28, 2, 12, 32, 3)
    assert files.shown(rows.data[:, 0]) == list(range(28))
    assert files.shown(rows.data[:, 1]) == list(range(255, 255 - 28, -1))


def test_a_dataset_that_does_not_fit_is_refused_before_decoding(tmp_path, decoded):
    root = files.write(tmp_path)
    state = load_lerobot(ONE, root, load_lerobot(ONE, root))
    decoded.clear()
    with pytest.raises(ValueError, match="its 28 steps take 28 rows, and the buffer has 4 free"):
        load_lerobot(ONE, root, state)
    assert not decoded
    assert jax.device_get(ONE.size(load_lerobot(ONE, root, state, overwrite=True))) == 60


@pytest.mark.parametrize(
    ("version", "indices", "without", "step"),
    [
        ("v2.1", range(6, 17), [10], "step 10 of the 11 in episode 2"),
        ("v2.1", range(6, 18), [4], "step 4 of the 11 in episode 2"),
        ("v3.0", range(21), [20], "step 3 of the 4 in episode 3"),
        ("v3.0", range(21), [6], "step 0 of the 11 in episode 2"),
    ],
)
def test_a_missing_frame_shifts_nothing(tmp_path, version, indices, without, step):
    root = files.write(tmp_path, version)
    files.write_video(root / MOVIE[version], indices, without, bf="0")
    refused(root, MOVIE[version], f"{step}, so it has too few frames")


def test_an_episode_never_gets_a_frame_of_the_next_one(tmp_path):
    root = files.write(tmp_path)
    edit_cell(root / DATA["v3.0"], "timestamp", 4, 5 / files.FPS)
    refused(root, MOVIE["v3.0"], "step 4 of the 5 in episode 0")
    edit_cell(root / LISTING["v3.0"], f"videos/{VIDEO}/to_timestamp", 0, 16 / files.FPS)
    refused(root, MOVIE["v3.0"], "too few frames for episode 2, which has 11 steps and 10 frames")


@both_layouts
@pytest.mark.parametrize("part", ["info", "listing", "data", "video"])
def test_a_bad_file_is_named(tmp_path, version, part):
    root = files.write(tmp_path, version)
    others = {"listing": LISTING, "data": DATA, "video": MOVIE}
    file = root / ("meta/info.json" if part == "info" else others[part][version])
    whole = file.read_bytes()
    for contents in (whole[: len(whole) // 2], b"", b"\xff" * 99):
        file.write_bytes(contents)
        refused(root, file, "is damaged")
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    refused(root, file, "is a Git LFS pointer.*git lfs pull")
    file.unlink()
    if (version, part) == ("v3.0", "listing"):
        refused(root, "meta/episodes", "it lists 2 episodes, but info.json counts 5")
    else:
        refused(root, file, "lacks|is missing", FileNotFoundError)


def test_a_frame_that_cannot_be_decoded_is_named(tmp_path):
    file = files.write(tmp_path) / MOVIE["v3.0"]
    with av.open(str(file)) as container:
        position = [packet.pos for packet in container.demux()][8]
    contents = bytearray(file.read_bytes())
    contents[position : position + 8] = b"\xff" * 8
    file.write_bytes(contents)
    refused(tmp_path, file, "is damaged")


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("episode_index", 1, "4 rows of episode 0, whose length is listed as 5"),
        ("frame_index", 4, "rows of episode 0 do not follow each other"),
        ("next.reward", None, "'next.reward' has missing values"),
        ("next.reward", [1.0, 2.0], "'next.reward' has lists of 1 and of 2 values"),
        (IMAGE, {"path": "frame.png"}, "step 3 in episode 0 is not embedded"),
        (IMAGE, {"bytes": files.png(files.picture(0))["bytes"][:-30]}, "step 3 .* be decoded"),
        (IMAGE, files.png(np.full((32, 64), 300, np.uint16)), "more than 8 bits"),
    ],
)
def test_a_bad_row_is_named(tmp_path, column, value, cause):
    edit_cell(files.write(tmp_path) / DATA["v3.0"], column, 3, value)
    refused(tmp_path, DATA["v3.0"], cause)


def test_a_depth_video_is_refused(tmp_path):
    files.write(tmp_path, pixels="gray12le", codec="libx265")
    refused(tmp_path, MOVIE["v3.0"], "more than 8 bits")


def test_bad_metadata_is_named(tmp_path):
    refused(tmp_path / "lerobot/pusht", "", "no such folder", FileNotFoundError)
    root = files.write(tmp_path, "v2.1")
    edit_info(root, features=files.FEATURES | {"force": {"dtype": "float32"}})
    refused(root, "data/chunk-000/episode_000000.parquet", "lacks the column 'force'")
    edit_info(root, data_path="{unknown}.parquet")
    refused(root, "meta/info.json", "lacks the entry 'unknown'")
    edit_info(root, codebase_version="v4.0")
    refused(root, "meta/info.json", "version 'v4.0', but jaxbuf reads only v2.0, v2.1, v3.0")
    (root / "meta").rename(root / "meta_data")
    refused(root, "meta_data/info.json", "version '1'")


def test_bad_arguments_are_named(tmp_path):
    root = files.write(tmp_path)
    for options, error, cause in [
        ({"keys": ["actions"]}, ValueError, "'actions', but .* no such feature.*action.grid"),
        ({"keys": ["note"]}, ValueError, "'note', which is text"),
        ({"keys": ["task"]}, ValueError, "load 'task_index'"),
        ({"keys": []}, ValueError, "`keys` is empty"),
        ({"resize": 96}, TypeError, "`resize` must be two integers"),
        ({"resize": (96.0, 96.0)}, TypeError, "`resize` must be two integers"),
        ({"resize": (0, 96)}, ValueError, "`resize` must be a positive"),
    ]:
        with pytest.raises(error, match=cause):
            load_lerobot(ONE, root, **options)


@pytest.mark.parametrize(("module", "name"), [("pyarrow",) * 2, ("av",) * 2, ("PIL", "pillow")])
def test_a_missing_package_is_named(tmp_path, monkeypatch, module, name):
    root = files.write(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"needs {name}, .* extra `lerobot`"):
        load_lerobot(ONE, root)


def test_importing_the_loader_imports_none_of_its_packages():
    code = "import sys, jaxbuf.datasets; print({'pyarrow', 'av', 'PIL'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.full
def test_a_long_episode_is_not_decoded_all_at_once(tmp_path):
    root = files.write(tmp_path, lengths=(1, 1, 1000))
    peak = peak_bytes(lambda: load_lerobot(ONE, root, overwrite=True))
    assert peak < 1000 * files.picture(0).nbytes / 4


@pytest.mark.quick_cases("v3.0-__index_level_0__")
@pytest.mark.parametrize(
    ("version", "column"), [("v3.0", "__index_level_0__"), ("v3.0", "task"), ("v2.1", "task")]
)
def test_the_recipe_of_the_manual(tmp_path, monkeypatch, lenient, version, column):
    lengths = (5, 1, 60, 4)
    files.write(tmp_path / "my-dataset", version, lengths, task_column=column)
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/how-to/lerobot.md").read_text()
    names = {}
    for block in re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        exec(block, names)
        if "jaxbuf.save(" in block:
            shutil.rmtree("my-dataset")  # Training needs only the converted folder.
    batch = jax.device_get(names["batch"])
    index = batch.data["action"][:, 0, 0].astype(int)
    episode = np.searchsorted(np.cumsum(lengths), index, "right")
    stop = np.cumsum(lengths)[episode]
    first = stop - np.take(lengths, episode)
    assert batch.mask.all()
    assert files.shown(batch.data[VIDEO][:, 0]) == np.maximum(index - 1, first).tolist()
    assert files.shown(batch.data[VIDEO][:, 1]) == index.tolist()
    chunks = np.minimum(index[:, None] + np.arange(50), stop[:, None] - 1)
    assert np.array_equal(batch.data["action"][..., 0], chunks)
    assert names["prompts"] == [files.TASKS[number % 2] for number in episode]
