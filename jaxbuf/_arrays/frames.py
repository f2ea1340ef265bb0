"""Builds frame stacks from rows that hold each frame once.

The *picks* of `[N, L]` stacks are an `[N, L, frames]` array. It has each frame's position among the
flattened rows of a request, or -1 for a frame of zeros.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jaxbuf import _xla
from jaxbuf._step.spec import Leaf


def stacked_leaf(leaf: Leaf, frames: int, axis: int) -> Leaf:
    """Describes one stack of `frames` frames as a leaf. `axis` must not be negative."""
    return dataclasses.replace(leaf, shape=(*leaf.shape[:axis], frames, *leaf.shape[axis:]))


def piece_bytes(leaf: Leaf, axis: int) -> int:
    """Returns how many bytes of one frame lie together in a stack."""
    return math.prod(leaf.shape[axis:]) * leaf.dtype.itemsize


def _picked(words: Array, picks: Array) -> Array:
    """Returns the words of each picked frame, and zeros where the pick is -1."""
    return _xla.where_rows(picks >= 0, _xla.take(words, picks))


def stack_values(leaf: Leaf, words: Array, picks: Array, axis: int) -> Array:
    """Builds `[N, L, ...]` stacks from `[rows, words]` frames."""
    return jnp.moveaxis(leaf.decode(_picked(words, picks)), 2, axis + 2)


def stack_words(leaf: Leaf, words: Array, picks: Array, axis: int) -> Array:
    """Builds the same stacks as `[N * L, words]` words of the `stacked_leaf`."""
    stacks = math.prod(picks.shape[:2])
    frames = picks.shape[2]
    piece = piece_bytes(leaf, axis) // leaf.word.itemsize
    pieces = _picked(words, picks).reshape(stacks, frames, leaf.words // piece, piece)
    return pieces.swapaxes(1, 2).reshape(stacks, frames * leaf.words)
