"""Rows of the kinds that a compressed leaf can hold, as `[N, bytes]` arrays of uint8."""

import numpy as np


def noise(rows, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (rows, width), np.uint8)


def game(rows, width, seed=0):
    """A fixed picture with a few objects that move over it."""
    rng = np.random.default_rng(seed)
    frames = np.tile(noise(1, width, seed), (rows, 1))
    for start, speed, colour in rng.integers(1, 256, (3, 3)):
        places = start + speed * np.arange(rows)[:, None] + np.arange(5)
        np.put_along_axis(frames, places % width, colour, axis=1)
    return frames
