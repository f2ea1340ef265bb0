"""Checks what a caller passes in, before any state is donated, and converts it to fixed dtypes.

Host values are copied, because on the CPU, JAX may alias a NumPy array and read it after the call
has returned. In the functions here, `argument` is the name that an error gives to the value, and
`hint` is a phrase that tells the user which shape was expected.
"""

import functools
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbuf import _xla
from jaxbuf._batch import Draw, Index
from jaxbuf._step import tensors
from jaxbuf._step.spec import Leaf, Spec, as_dicts, is_key, is_numeric, path_of, show, x64

Shape = tuple[int, ...]

# The kinds of dtype, in order: a cast to a lower kind can lose values.
_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)


def flatten(spec: Spec, step: Any, argument: str) -> list[Any]:
    """Checks the structure of `step`, and returns its leaves. Mappings match by key."""
    leaves, tree = jax.tree.flatten(step)
    if tree == spec.tree:
        return leaves
    step, positions = as_dicts((step, spec.positions()), all_kinds=True)
    plain: Any = jax.tree.structure(step)
    if plain == jax.tree.structure(positions):
        leaves = jax.tree.leaves(step)
        return [leaves[i] for i in np.argsort(jax.tree.leaves(positions))]
    given = [path_of(keys) for keys, _ in jax.tree.leaves_with_path(step)]
    expected = [leaf.path for leaf in spec.leaves]
    problems = [
        f"{what} {', '.join(repr(show(path)) for path in paths[:8])}"
        for what, paths in (
            ("lacks", [path for path in expected if path not in given]),
            ("has the unexpected", [path for path in given if path not in expected]),
        )
        if paths
    ]
    problem = " and ".join(problems) or f"is {tree}, but the example was {spec.tree}"
    raise ValueError(
        f"`{argument}` {problem}. Give it the structure of the example step, whose "
        f"leaves are: {spec.names()}. A list counts as structure; make it an array."
    )


def subtree(spec: Spec, tree: Any, leading: Shape, argument: str, hint: str) -> dict[int, Any]:
    """Checks a pytree that holds some of a step's leaves, and returns them by their position."""
    positions = {leaf.path: i for i, leaf in enumerate(spec.leaves)}
    found = {}
    for keys, value in jax.tree.leaves_with_path(as_dicts(tree)):
        i = positions.get(path_of(keys))
        if i is None:
            what = f"the leaf '{show(path_of(keys))}'" if keys else "a bare array"
            raise ValueError(
                f"`{argument}` has {what}, which the example lacks. Give a part of a step, nested "
                f"as in the example, whose leaves are: {spec.names()}."
            )
        found[i] = conform(spec.leaves[i], value, leading, argument, hint)
    return found


def conform(
    leaf: Leaf, value: Any, leading: Shape, argument: str, hint: str, by_dtype: bool = False
) -> Any:
    """Casts `value` to the leaf's dtype, after checking that its shape is `leading + leaf.shape`.

    With `by_dtype`, a host value of an unsafe dtype is refused even if it converts exactly.
    """
    array, weak = _as_array(value, argument, leaf)
    if array.shape != leading + leaf.shape:
        raise ValueError(
            f"`{argument}` leaf '{show(leaf.path)}' has shape {array.shape}, but "
            f"{leading + leaf.shape} was expected: {hint}, and in the example it is {leaf.shape}."
        )
    on_host = isinstance(array, np.ndarray)
    if array.dtype == leaf.dtype and not weak:
        return array.copy() if on_host else array
    dtype = array.dtype if is_key(array.dtype) else jax.dtypes.canonicalize_dtype(array.dtype)
    if not fits(dtype, leaf.dtype, weak):
        if on_host and not by_dtype:
            cast = exactly(array, leaf.dtype)
            if cast is not None:
                return cast
        raise TypeError(
            f"`{argument}` leaf '{show(leaf.path)}' is {array.dtype}, but the buffer stores "
            f"{leaf.dtype}, and that cast could change a value. Cast it yourself with .astype, or "
            f"give the example step the dtype {dtype}."
        )
    if not on_host:
        return lax.convert_element_type(array, leaf.dtype)
    if array.dtype.kind in "iu" and _kind(leaf.dtype) == _INTEGER:
        limits = jnp.iinfo(leaf.dtype)
        outside = (array < int(limits.min)) | (array > int(limits.max))
        if outside.any():
            fix = "Give the example step a wider dtype."
            if leaf.dtype.itemsize == 4 and not x64():
                fix = (
                    "JAX stores 64-bit integers in 32 bits unless its x64 mode is on: set "
                    "jax_enable_x64, and give the example step a 64-bit dtype."
                )
            raise ValueError(
                f"`{argument}` leaf '{show(leaf.path)}' holds {array[outside].flat[0]}, which does "
                f"not fit the buffer's {leaf.dtype}. {fix}"
            )
    return array.astype(leaf.dtype)


def exactly(array: np.ndarray, dtype: Any) -> np.ndarray | None:
    """Casts a real NumPy array to `dtype`, or returns None if that would change any value."""
    if is_key(dtype) or not _is_real(array.dtype):
        return None
    with np.errstate(all="ignore"):
        # Some of JAX's dtypes have no cast to each other, but all have one to and from this.
        wide = array if array.dtype.kind in "iu" and array.itemsize == 8 else array.astype(float)
        cast = wide.astype(dtype)
        back = cast.real if cast.dtype.kind == "c" else cast
        # A changed integer can look equal by wrapping around and back, or by rounding to the same
        # float, but never in both ways. So compare in both.
        same = (back.astype(wide.dtype) == wide) & (back.astype(float) == wide)
        return cast if (same | (np.isnan(wide) & np.isnan(back.astype(float)))).all() else None


def _as_array(value: Any, argument: str, leaf: Leaf | None = None) -> tuple[Any, bool]:
    """Returns a JAX or NumPy array, and whether it is weakly typed, as Python scalars are."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        weak = False
    elif isinstance(value, Array):
        return value, getattr(value, "weak_type", False)
    else:
        weak = isinstance(value, int | float | complex)
        array = np.asarray(value if weak else tensors.as_numpy(value))
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if not is_numeric(array.dtype):
        where = f" leaf '{show(leaf.path)}'" if leaf else ""
        raise TypeError(f"`{argument}`{where} must be an array of numbers; got {value!r:.80}.")
    return array, weak


@functools.cache
def _kind(dtype: np.dtype) -> int:
    """Returns `_BOOL`, `_INTEGER`, `_FLOAT` or `_COMPLEX`."""
    kinds = (np.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next(rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))


def _is_real(dtype: np.dtype) -> bool:
    return not is_key(dtype) and _kind(dtype) < _COMPLEX


@functools.cache
def fits(source: np.dtype, target: np.dtype, weak: bool) -> bool:
    """Returns whether `target` holds every `source` value. If `weak`, only the kinds count."""
    if source == target or is_key(source) or is_key(target):
        return source == target
    if _kind(source) > _kind(target):
        return False
    if weak:
        return True
    if _kind(target) == _FLOAT and float(jnp.finfo(target).min) > 0:  # float8_e8m0fnu has no zero.
        return False
    if source == np.bool_:
        return True
    if _kind(source) == _INTEGER:
        have = jnp.iinfo(source)
        if _kind(target) == _INTEGER:
            return jnp.iinfo(target).min <= have.min and have.max <= jnp.iinfo(target).max
        return have.max <= min(2 ** (jnp.finfo(target).nmant + 1), float(jnp.finfo(target).max))
    narrow = jnp.finfo(source)
    wide = jnp.finfo(target)
    return (
        narrow.nmant <= wide.nmant
        and narrow.nexp <= wide.nexp
        and narrow.bits < wide.bits + (_kind(target) == _COMPLEX)
    )


def flag(value: Any, shapes: tuple[Shape, ...], argument: str, hint: str) -> Any:
    """Checks a flag or mask against `shapes`. A Python bool is broadcast to the first shape.

    One more last axis of size 1 is dropped.
    """
    if value is None:
        return None
    if isinstance(value, bool):
        return np.full(shapes[0], value)
    array, _ = _as_array(value, argument)
    if array.shape not in shapes:
        if not _is_column(array, shapes):
            raise ValueError(
                f"`{argument}` has shape {array.shape}, but {shapes[0]} was expected: {hint}."
            )
        array = array.squeeze(-1)
    if isinstance(array, Array):
        return array if array.dtype == np.bool_ else array.astype(bool)
    if array.dtype != np.bool_ and not ((array == 0) | (array == 1)).all():
        raise ValueError(f"`{argument}` must hold bools, or 0s and 1s; got {array!r:.80}.")
    return array.astype(bool)


def _is_column(array: Any, shapes: tuple[Shape, ...]) -> bool:
    """Returns whether `array` has one of `shapes` and then an axis of size 1, as in TorchRL."""
    return array.shape[-1:] == (1,) and array.shape[:-1] in shapes


def key(value: Any) -> Any:
    """Checks that `value` is one typed or legacy PRNG key, and returns it."""
    dtype = getattr(value, "dtype", None)
    shape = getattr(value, "shape", None)
    if dtype is not None:
        is_one_key = shape == () if is_key(dtype) else dtype == np.uint32 and shape in ((2,), (4,))
        if is_one_key:
            return value.copy() if isinstance(value, np.ndarray) else value
    came = repr(value) if dtype is None else f"{dtype} of shape {shape}"
    raise TypeError(f"`key` must be one PRNG key, such as jax.random.key(0); got {came:.80}.")


def gamma(value: Any) -> Any:
    """Checks a discount and returns it as a float32 scalar. None passes through."""
    if value is None:
        return None
    array, _ = _as_array(value, "gamma")
    scalar = not array.shape and _is_real(array.dtype)
    if not scalar or (isinstance(array, np.ndarray) and not 0 <= array <= 1):
        raise ValueError(f"`gamma` must be one number from 0 to 1; got {value!r:.80}.")
    return array.astype(np.float32)


def index(value: Any) -> Index:
    """Checks that `value` is an `Index`, and returns it with its host values copied."""
    if not isinstance(value, Index):
        raise TypeError(
            f"`index` must be a batch's index, `batch.index`; got {type(value).__name__}. Slice it "
            "with jax.tree.map."
        )
    return _copied(value)


def items(value: Any) -> Draw | Index:
    """Checks that `value` is a `Draw` or an `Index`, and returns it with host values copied."""
    if not isinstance(value, Draw | Index):
        fix = " draw returns (state, drawn): unpack it." if isinstance(value, tuple) else ""
        raise TypeError(
            "`items` must be a Draw, from draw, or an Index, such as `batch.index`; got "
            f"{type(value).__name__}.{fix}"
        )
    shapes = {np.shape(x) for x in jax.tree.leaves(value)}
    if len(shapes) > 1:
        raise ValueError(
            f"The arrays of `items` differ in shape: {sorted(shapes)}. Slice all of them alike, "
            "with jax.tree.map."
        )
    return _copied(value)


def _copied(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if isinstance(x, Array) else np.array(x), tree)


def priorities(value: Any, shape: Shape, argument: str, hint: str) -> Any:
    """Checks priorities, and returns them as float32s of the given `shape`.

    `value` may have that shape, that shape with an extra last axis of size 1, or be one number.
    """
    array, _ = _as_array(value, argument)
    if array.shape not in (shape, ()):
        if not _is_column(array, (shape,)):
            raise ValueError(f"`{argument}` has shape {array.shape}, but {hint}.")
        array = array.squeeze(-1)
    if not _is_real(array.dtype):
        raise TypeError(f"`{argument}` must be real numbers; got {array.dtype}.")
    array = array.astype(np.float32)
    spread = jnp.broadcast_to if isinstance(array, Array) else np.broadcast_to
    return array if array.shape == shape else spread(array, shape)


@_xla.explicit_transfers
def integers(value: Any, argument: str) -> Any:
    """Checks streams or positions, and returns them as int32s.

    A value beyond the range of int32 is clipped to it, and so still names no item.
    """
    array, _ = _as_array(value, argument)
    if not array.size and not isinstance(array, Array):
        return array.astype(np.int32)
    if is_key(array.dtype) or _kind(array.dtype) != _INTEGER:
        raise TypeError(f"`{argument}` must be integers; got {array.dtype}.")
    if not np.can_cast(array.dtype, np.int32):
        low = max(-(2**31), int(jnp.iinfo(array.dtype).min))
        array = array.clip(*np.array([low, 2**31 - 1], array.dtype))
    return array.astype(np.int32)


def axes_hint(streams: int | None, timed: bool, one_stream: bool = False) -> str:
    """Describes the leading axes that `add` or, if `timed`, `extend` takes, for an error."""
    if one_stream:
        takes = "extend takes [T, ...]" if timed else "add takes a step"
        return f"with stream=, {takes} with no stream axis"
    if streams is None:
        if timed:
            return "extend takes [T, ...] with one T throughout"
        return "add takes one step (extend takes many, and streams= adds a stream axis)"
    if timed:
        return (
            f"extend takes [T, {streams}, ...], time first and then streams, with one T throughout"
        )
    return f"add takes [{streams}, ...], one step per stream (extend takes many)"


def length(spec: Spec, leaves: list[Any]) -> int:
    """Returns the size of the leading time axis of the steps given to `extend`."""
    shape = np.shape(leaves[0])
    if not shape:
        raise ValueError(
            f"`steps` leaf '{show(spec.leaves[0].path)}' is a scalar, but extend takes a leading "
            "time axis. Use add for one step."
        )
    return shape[0]


def writable(
    spec: Spec,
    fields: Any,
    leading: Shape,
    hint: str,
    stacked: Container[int],
    fixed: Container[int],
) -> dict[int, Any]:
    """Checks an update's `fields` as `subtree` does, and refuses `stacked` and `fixed` leaves."""
    paths = {path_of(keys) for keys, _ in jax.tree.leaves_with_path(as_dicts(fields))}
    for i, leaf in enumerate(spec.leaves):
        if leaf.path in paths and i in stacked:
            raise ValueError(
                f"update cannot write '{show(leaf.path)}': it is stacked, so each of its frames "
                "belongs to several steps. Store what you write back in a leaf of its own."
            )
        if leaf.path in paths and i in fixed:
            name = leaf.path[0] if len(leaf.path) == 1 else leaf.path
            raise ValueError(
                f"update cannot write '{show(leaf.path)}': it is read-only once it has left the "
                f"device. Give the storage writable=[{name!r}], or keep it on the device with "
                f"resident=[{name!r}]."
            )
    return subtree(spec, fields, leading, "fields", hint)
