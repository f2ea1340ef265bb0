"""DreamerV3's folders from before April 2024, in which a chunk is saved again as it grows."""

import numpy as np
import pytest

from jaxbuf.datasets import load_dreamer
from tests.datasets import rows
from tests.datasets.rows import LENGTHS, ONE, TWO, episode, everything, stored

SIZE = 8
NO_SUCCESSOR = "0" * 22


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    rows.shrink(monkeypatch)


def write(folder, worker, numbers, saves):
    """Saves each full chunk, and the open one when the worker has written as many as `saves`."""
    number = np.repeat(numbers, [LENGTHS[i] + 1 for i in numbers])
    t = np.concatenate([np.arange(LENGTHS[i] + 1) for i in numbers])
    last = t == np.array(LENGTHS)[number]
    arrays = {
        "obs": 100.0 * number + t,
        "action": (t + 1) * ~last,
        "reward": np.maximum(t - 0.5, 0),
        "is_first": t == 0,
        "is_last": last,
        "is_terminal": last & (number % 2 == 0),
        "reset": last,
        "id": np.zeros((len(t), 16), np.uint8),
    }
    full = [(end, True) for end in range(SIZE, max(saves) + 1, SIZE)]
    for end, linked in full + [(end, False) for end in saves]:
        chunk, length = (end - 1) // SIZE, (end - 1) % SIZE + 1
        data = {key: np.ones((SIZE, *x.shape[1:]), x.dtype) for key, x in arrays.items()}
        for key, x in arrays.items():
            data[key][:length] = x[end - length : end]
        successor = f"{worker}{chunk + 1}" if linked else NO_SUCCESSOR
        name = f"20230301T00000{chunk}F000000-{worker}{chunk}-{successor}-{length}.npz"
        np.savez_compressed(folder / name, **data)


@pytest.mark.parametrize("buffer", [ONE, TWO])
def test_each_row_comes_once(buffer, tmp_path):
    write(tmp_path, "a", [0, 2], saves=[3, 8, 10, 13, 16])
    write(tmp_path, "b", [1, 3], saves=[2, 7])
    state = load_dreamer(buffer, tmp_path)
    assert stored(buffer, state) == everything()
    assert set(next(buffer.iter_rows(state)).data) == {"obs", "action", "reward"}


def test_the_unwritten_rows_of_an_open_episode_are_left_out(tmp_path):
    write(tmp_path, "a", [2], saves=[9, 11])
    (found,) = stored(ONE, load_dreamer(ONE, tmp_path))
    assert found == [*episode(2, 10, terminated=False, closing=False), (210, 11, 0, "final")]
    state = load_dreamer(ONE, tmp_path, keep_rows=True)
    assert ONE.size(state) == 11 and {"id", "reset"} < set(next(ONE.iter_rows(state)).data)
