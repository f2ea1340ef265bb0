"""`load_arrays` on the layouts of D4RL, d3rlpy and OGBench."""

import io
import itertools

import numpy as np
import pytest

from jaxbuf import Buffer, Online, Slices, Transitions
from jaxbuf.datasets import _loader, load_arrays
from tests.datasets import rows
from tests.datasets.rows import LENGTHS, ONE, STEPS, TWO, episode, everything, stored


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    rows.shrink(monkeypatch)


def d4rl(*without, lengths=LENGTHS):
    number = np.repeat(np.arange(len(lengths)), lengths)
    t = np.concatenate([np.arange(x) for x in lengths])
    last = t + 1 == np.repeat(lengths, lengths)
    arrays = {
        "observations": 100.0 * number + t,
        "next_observations": 100.0 * number + t + 1,
        "actions": t + 1,
        "rewards": t + 0.5,
        "terminals": last & (number % 2 == 0),
        "timeouts": last & (number % 2 == 1),
    }
    return {key: value for key, value in arrays.items() if key not in without}


def with_final_rows():
    """Each episode has one more row, for its final observation."""
    return d4rl("next_observations", lengths=[x + 1 for x in LENGTHS])


@pytest.mark.parametrize("buffer", [ONE, TWO, STEPS])
def test_next_observations_close_the_episodes(buffer):
    assert stored(buffer, load_arrays(buffer, d4rl())) == everything(closing=buffer is not STEPS)


def test_without_next_observations_no_successor_is_invented():
    assert stored(TWO, load_arrays(TWO, d4rl("next_observations"))) == everything(closing=False)


@pytest.mark.parametrize("block_bytes", [1, 60, 100, 10_000])
def test_a_cut_without_a_flag_ends_the_episode(block_bytes, monkeypatch):
    rows.shrink(monkeypatch, block_bytes)
    assert stored(TWO, load_arrays(TWO, d4rl("timeouts"))) == everything()


def test_transitions_are_those_of_the_arrays_in_any_order():
    buffer = Buffer(60, view=Transitions(gamma=0.5), sampler=Online(None))
    order = np.random.default_rng(0).permutation(19)
    arrays = {key: value[order] for key, value in d4rl("timeouts").items()}
    state = load_arrays(buffer, arrays)
    assert buffer.num_items(state) == 19
    data = buffer.read(state, buffer.index(state, 0, np.arange(19)))[1].data
    np.testing.assert_array_equal(data.first["obs"], arrays["observations"])
    np.testing.assert_array_equal(data.next["obs"], arrays["next_observations"])
    np.testing.assert_array_equal(data.reward, arrays["rewards"])
    np.testing.assert_array_equal(data.discount, 0.5 * ~arrays["terminals"])


def test_the_next_episodes_first_observation_closes_none():
    """D4RL's `qlearning_dataset` shifts the observations, and drops each step that timed out."""
    arrays = d4rl(lengths=(3, 4, 2, 3))
    arrays["next_observations"] = np.roll(arrays["observations"], -1)
    kept = ~arrays.pop("timeouts")
    state = load_arrays(ONE, {key: value[kept] for key, value in arrays.items()})
    dead = [episode(0, 3, closing=False), episode(2, 2, closing=False)]
    assert stored(ONE, state) == [dead[0], episode(1, 3), dead[1], episode(3, 2)]


def test_neither_rounding_nor_nan_is_a_cut():
    arrays = d4rl()
    for key, dtype in (("observations", np.float32), ("next_observations", np.float64)):
        noise = np.stack([arrays[key] / 3, np.full(19, np.nan)], -1)
        arrays[key] = {"x": arrays[key], "noise": noise.astype(dtype)}
    state = load_arrays(ONE, arrays, transform=lambda x: x | {"obs": x["obs"]["x"]})
    assert stored(ONE, state) == everything()


def test_terminals_alone_are_ambiguous():
    arrays = d4rl("next_observations")
    arrays["terminals"] |= arrays.pop("timeouts")
    with pytest.raises(ValueError, match=r"neither 'timeouts' nor.*time_limit=.*terminals="):
        load_arrays(ONE, arrays)
    for meaning in ("terminated", "truncated"):
        found = stored(ONE, load_arrays(ONE, arrays, terminals=meaning, terminal_runs="split"))
        assert found == everything(terminated=meaning == "terminated", closing=False)


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("block_bytes", [1, 3, 100])
def test_a_time_limit_truncates_whether_or_not_it_is_marked(marked, block_bytes, monkeypatch):
    rows.shrink(monkeypatch, block_bytes)
    lengths = (3, 5, 1, 5, 4, 2)
    arrays = d4rl("next_observations", lengths=lengths)
    arrays["terminals"] |= arrays.pop("timeouts") & marked & (arrays["actions"] == 5)
    found = stored(ONE, load_arrays(ONE, arrays, time_limit=5))
    assert found == [episode(i, length, closing=False) for i, length in enumerate(lengths)]


def d3rlpy(arrays):
    ends = (arrays["terminals"] | arrays.pop("timeouts")).astype(np.float32)
    columns = {key: arrays[key][:, None].astype(np.float32) for key in ("rewards", "terminals")}
    return arrays | columns | {"episode_terminals": ends, "discrete_action": True}


def test_d3rlpy():
    arrays = d3rlpy(d4rl("next_observations")) | {"version": "1.0"}
    assert stored(ONE, load_arrays(ONE, arrays)) == everything(closing=False)


@pytest.mark.parametrize("buffer", [TWO, STEPS])
def test_old_d3rlpy_holds_rewards_that_arrived(buffer):
    arrays = d3rlpy(with_final_rows())
    arrays["rewards"] -= 1
    with pytest.raises(ValueError, match=r"before 1\.1.*terminals='arrival'"):
        load_arrays(buffer, arrays)
    found = stored(buffer, load_arrays(buffer, arrays, terminals="arrival"))
    assert found == everything(closing=buffer is TWO)


@pytest.mark.parametrize("form", ["file", "compact", "regular"])
@pytest.mark.parametrize("single_task", [False, True])
def test_ogbench_has_only_time_limits(form, single_task):
    arrays = d4rl() if form == "regular" else with_final_rows()
    arrays["terminals"] |= arrays.pop("timeouts")
    if form == "compact":
        arrays["valids"] = 1.0 - arrays["terminals"]
        arrays["terminals"] |= np.roll(arrays["terminals"], -1)
    if single_task:
        arrays["masks"] = (arrays["actions"] % 3 != 0).astype(np.float32)
    else:
        del arrays["rewards"]
    options = {"terminals": "final"} if form == "file" else {}
    state, wanted = load_arrays(TWO, arrays, **options), everything(terminated=False)
    if single_task:
        assert stored(TWO, state) == wanted
        masks = stored(TWO, state, lambda x: (x["obs"], x["mask"]))
        assert masks[0] == [(0, 1, ""), (1, 1, ""), (2, 0, "truncated"), (3, 0, "final")]
    else:
        found = stored(TWO, state, lambda x: [x[key] for key in sorted(x, reverse=True)])
        assert found == [[(obs, action, end) for obs, action, _, end in x] for x in wanted]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("given", ["path", "open", "bytes"])
def test_an_npz(save, given, tmp_path):
    path = tmp_path / "data.npz"
    save(path, **d4rl(), unused=np.array([rows.Trap()]))
    source = io.BytesIO(path.read_bytes()) if given == "bytes" else path
    with np.load(source, allow_pickle=True) as archive:
        state = load_arrays(TWO, str(path) if given == "path" else archive)
    assert stored(TWO, state) == everything()


def test_an_npz_with_nested_keys_in_another_memory_order(tmp_path):
    arrays = d4rl()
    for key in ("observations", "next_observations"):
        values = arrays.pop(key).astype(">f4")
        arrays[f"{key}/x"] = np.asfortranarray(np.stack([-values, values], -1))
    np.savez(tmp_path / "data.npz", **arrays)
    state = load_arrays(
        TWO, tmp_path / "data.npz", transform=lambda x: x | {"obs": x["obs"]["x"][:, 1]}
    )
    assert stored(TWO, state) == everything()


def test_an_hdf5_file_with_extras(tmp_path):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "data.hdf5"
    with h5py.File(path, "w") as file:
        for key, value in (d4rl() | {"infos/goal": d4rl()["actions"]}).items():
            file.create_dataset(key, data=value, compression="gzip")
        file["metadata/algorithm"] = "SAC"
    with h5py.File(path) as file:
        state = load_arrays(TWO, file, extras=["infos/goal"])
        group = load_arrays(TWO, file, extras="infos")
    assert stored(TWO, state, lambda x: (x["obs"], x["infos/goal"], x["reward"])) == everything()
    assert stored(TWO, group, lambda x: (x["obs"], x["infos"]["goal"], x["reward"])) == everything()
    with pytest.raises(ValueError, match=r"Pass it open, as h5py\.File"):
        load_arrays(TWO, path)


@pytest.mark.parametrize("fault", ["cut", "flipped", "pickle"])
def test_a_damaged_npz_is_named(fault, tmp_path):
    path, arrays = tmp_path / "data.npz", d4rl()
    np.savez(
        path, **arrays | ({"actions": np.array([rows.Trap()] * 19)} if fault == "pickle" else {})
    )
    contents = bytearray(path.read_bytes())
    if fault == "flipped":
        contents[contents.index(arrays["rewards"].tobytes())] ^= 1
    path.write_bytes(contents[:-40] if fault == "cut" else contents)
    with pytest.raises(ValueError, match=r"data\.npz is damaged"):
        load_arrays(ONE, path)


def test_a_flipped_bit_in_a_long_array_is_found(tmp_path):
    """The array is longer than what `zipfile` reads, and so tests, along with its header."""
    path, arrays = tmp_path / "data.npz", d4rl("next_observations")
    wide = np.repeat(arrays["observations"][:, None], 100, 1)
    np.savez(path, **arrays | {"observations": wide})
    contents = bytearray(path.read_bytes())
    contents[contents.index(wide[9].tobytes()) + 8] ^= 1
    path.write_bytes(contents)
    with pytest.raises(ValueError, match="fails its checksum"):
        load_arrays(TWO, path, transform=lambda x: x | {"obs": x["obs"][:, 0]})


@pytest.mark.parametrize(
    ("arrays", "options", "error", "message"),
    [
        ([1, 2], {}, TypeError, "must be a mapping"),
        (".", {}, IsADirectoryError, "load_episode_files"),
        ("absent.npz", {}, FileNotFoundError, "absent.npz"),
        (d4rl("actions"), {}, ValueError, "lacks 'actions'. Its keys are: next_obs"),
        ({key: x[:0] for key, x in d4rl().items()}, {}, ValueError, "has no steps"),
        (d4rl() | {"rewards": np.zeros(18)}, {}, ValueError, r"'rewards' has shape \(18,\)"),
        (d4rl() | {"timeouts": np.zeros((19, 2))}, {}, ValueError, "one number for each row"),
        (d4rl() | {"next_observations": np.zeros((19, 2))}, {}, ValueError, "but 'next_obs"),
        (d4rl(), {"extras": ["goal"]}, ValueError, "lacks 'goal'"),
        (d4rl(), {"extras": ["obs"]}, ValueError, "another part of a step"),
        (d4rl(), {"extras": 3}, TypeError, "list of keys"),
        (d4rl(), {"terminals": "done"}, ValueError, "must be one of"),
        (d4rl(), {"time_limit": 0}, ValueError, "at least 1"),
        (d4rl(), {"time_limit": 5, "terminals": "final"}, ValueError, "cannot cut"),
    ],
)
def test_bad_input(arrays, options, error, message):
    with pytest.raises(error, match=message):
        load_arrays(ONE, arrays, **options)


def test_a_refusal_counts_closing_rows_and_leaves_the_state():
    state = load_arrays(ONE, d4rl(lengths=[37]))
    with pytest.raises(ValueError, match="19 steps take 23 rows, and the buffer has 22 free"):
        load_arrays(ONE, d4rl(), state)
    assert ONE.size(load_arrays(ONE, d4rl(lengths=[10, 10]), state)) == 60
    with pytest.raises(ValueError, match="31 rows must go to one stream"):
        load_arrays(TWO, d4rl(lengths=[30]))
    state = load_arrays(ONE, d4rl(lengths=[29] * 4), overwrite=True)
    assert stored(ONE, state) == [episode(2, 29), episode(3, 29)]


def test_a_transform_does_not_change_the_arrays():
    def negate(steps):
        steps["reward"] *= -1
        return steps

    arrays = d4rl()
    state = load_arrays(ONE, arrays, transform=negate)
    assert stored(ONE, state, lambda x: (x["obs"], x["action"], -x["reward"])) == everything()
    np.testing.assert_array_equal(arrays["rewards"], d4rl()["rewards"])


@pytest.mark.parametrize("lengths", [[1000] * 2, [10] * 200], ids=["long", "short"])
@pytest.mark.quick_cases("long")
def test_memory_holds_a_small_part_of_a_compressed_file(lengths, tmp_path, monkeypatch):
    rows.shrink(monkeypatch, 1 << 17)
    monkeypatch.setattr(_loader, "_PIECE_STEPS", 16)
    arrays, path = d4rl(lengths=lengths), tmp_path / "data.npz"
    for key in ("observations", "next_observations"):
        arrays[key] = np.repeat(arrays[key][:, None], 1024, 1)
    np.savez_compressed(path, **arrays)
    options = {"overwrite": True, "transform": lambda x: x | {"obs": x["obs"][:, 0]}}
    peak = rows.peak_bytes(lambda: load_arrays(TWO, path, **options))
    assert peak < arrays["observations"].nbytes / 6


@pytest.mark.full
@pytest.mark.parametrize("streams", [None, 2, 5])
def test_random_episodes_with_any_block_size(streams, tmp_path, monkeypatch):
    buffer, path = Buffer(1000, streams=streams, view=Slices(1)), tmp_path / "data.npz"
    for seed, block_bytes in itertools.product(range(5), (1, 50, 130, 400, 1 << 20)):
        rows.shrink(monkeypatch, block_bytes)
        lengths = np.random.default_rng(seed).integers(1, 30, 12).tolist()
        np.savez_compressed(path, **d4rl("timeouts", lengths=lengths))
        found = stored(buffer, load_arrays(buffer, path))
        assert found == [episode(i, length) for i, length in enumerate(lengths)]
