"""How the leaves of one row lie in a column, a chunk or a file."""

import dataclasses
import functools

import numpy as np

from jaxbuf._step.spec import Leaf, LeafPath, Spec, is_key, show

_NUMPY_HEADER_LIMIT = 9000


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """The byte layout of some leaves of one row: one after the other, with no padding."""

    spec: Spec
    leaves: tuple[int, ...]

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(self.spec.leaves[i].nbytes for i in self.leaves)

    def offset(self, leaf: int) -> int:
        """Returns the byte at which a leaf begins, given its position in `Spec.leaves`."""
        return sum(self.spec.leaves[i].nbytes for i in self.leaves[: self.leaves.index(leaf)])

    def dtype(self) -> np.dtype:
        """Returns a dtype with a field per leaf, or raw bytes if `numpy.load` would refuse it."""
        fields = [_field(self.spec.leaves[i]) for i in self.leaves]
        names = [name for name, _, _ in fields]
        if len(set(names)) == len(names) and len(ascii(fields)) < _NUMPY_HEADER_LIMIT:
            return np.dtype(fields)
        return np.dtype((np.void, self.nbytes))


def field_name(path: LeafPath) -> str:
    """Returns a leaf's name in a `.npy` file."""
    return show(path).encode("ascii", "backslashreplace").decode()


def _field(leaf: Leaf) -> tuple[str, str, tuple[int, ...]]:
    """Describes a leaf as a field of a NumPy record. Dtypes that NumPy lacks become words."""
    name = field_name(leaf.path)
    if is_key(leaf.dtype):
        return name, leaf.word.str, (*leaf.shape, leaf.dtype.itemsize // 4)
    known_to_numpy = leaf.dtype.type.__module__ == "numpy"
    return name, (leaf.dtype if known_to_numpy else leaf.word).str, leaf.shape
