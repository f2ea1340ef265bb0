"""The usual NumPy ring buffer. `gymnasium_dqn.py` replaces it with jaxbuf's `ReplayBuffer`."""

import numpy as np


class NumpyBuffer:
    def __init__(self, capacity, seed):
        self.capacity, self.added, self.arrays = capacity, 0, {}
        self.rng = np.random.default_rng(seed)

    def __len__(self):
        return min(self.added, self.capacity)

    def add(self, step):
        for name, value in step.items():
            if name not in self.arrays:
                value = np.asarray(value)
                self.arrays[name] = np.zeros((self.capacity, *value.shape), value.dtype)
            self.arrays[name][self.added % self.capacity] = value
        self.added += 1

    def sample(self, size):
        rows = self.rng.integers(len(self), size=size)
        return {name: array[rows] for name, array in self.arrays.items()}
