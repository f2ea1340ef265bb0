"""Reads PyTorch's CPU tensors as NumPy arrays, without importing PyTorch."""

from typing import Any

import jax.numpy as jnp

_NOT_IN_NUMPY = ("bfloat16", "float8_")
"""The prefixes of the dtypes that PyTorch and JAX have, but NumPy lacks."""


def is_tensor(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "detach") and hasattr(kind, "numpy") and hasattr(kind, "__array__")


def as_numpy(value: Any) -> Any:
    """Returns a tensor as an array that may share its memory, and any other value as it is."""
    if not is_tensor(value):
        return value
    if value.device.type != "cpu":
        raise TypeError(
            f"A PyTorch tensor is on the device '{value.device}', but jaxbuf reads only those on "
            "the CPU. Pass tensor.cpu()."
        )
    tensor = value.detach()
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype.startswith(_NOT_IN_NUMPY):
        return tensor.float().numpy().astype(jnp.dtype(dtype))  # Both casts are exact.
    return tensor.numpy()
