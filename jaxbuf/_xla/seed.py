"""Random numbers for the samplers: a counter-based hash of the caller's key.

`jax.random.bits` is a loop of its own on the CPU and costs as much as the rest of a small sample,
and `jax.random.randint` is biased for large ranges (1% at 5e7). This hash is a dozen elementwise
operations that fuse into their consumer.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

_U = np.uint32


def scramble(x: Array) -> Array:
    """Permutes the uint32s so that every bit moves every other (Wellons's lowbias32)."""
    x = (x ^ (x >> _U(16))) * _U(0x7FEB352D)
    x = (x ^ (x >> _U(15))) * _U(0x846CA68B)
    return x ^ (x >> _U(16))


class Seed(NamedTuple):
    """Holds 64 bits from which a sampler derives its draws.

    A seed gives the same numbers every time. For an independent draw, `fold` it first.
    """

    a: Array
    b: Array

    @classmethod
    def of(cls, key: Array) -> "Seed":
        """Makes a seed from a typed or a legacy key of any implementation."""
        typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        words = (jax.random.key_data(key) if typed else key).reshape(-1)
        seed = cls(words[0], words[-1])
        for word in range(1, len(words) - 1):
            seed = seed.fold(words[word])
        return seed.fold(0)

    def fold(self, data: Array | int) -> "Seed":
        """Returns an independent seed for each value of `data`."""
        b = self.b ^ scramble(self.a + lax.convert_element_type(data, _U) + _U(0x9E3779B9))
        return Seed(self.a ^ scramble(b), b)

    def bits(self, shape: tuple[int, ...], variant: Array | int = 0) -> Array:
        """Returns uniform uint32s. Each `variant` gives an independent array of this shape."""
        size = math.prod(shape)
        first = self.a + lax.convert_element_type(variant, _U) * _U(size)
        return scramble(scramble(lax.iota(_U, size) + first) ^ self.b).reshape(shape)

    def uniform(self, shape: tuple[int, ...], variant: Array | int = 0) -> Array:
        """Returns uniform float32s in [0, 1)."""
        return (self.bits(shape, variant) >> _U(8)).astype(np.int32).astype(np.float32) * 2.0**-24

    def below(self, limit: Array, shape: tuple[int, ...]) -> Array:
        """Returns uniform int32s in [0, limit), or 0 for a limit of 0, with a bias under 2^-32."""
        # The top third of the 96-bit product of the limit and a 64-bit fraction.
        limit = limit.astype(_U)
        high, low = self.bits(shape, 0), self.bits(shape, 1)
        middle = high * limit
        carry = middle + _high_half(low, limit) < middle
        return (_high_half(high, limit) + carry.astype(_U)).astype(np.int32)


def _high_half(x: Array, y: Array) -> Array:
    """Returns the upper 32 bits of `x * y`, without a 64-bit type."""
    half = _U(16)
    low = _U(0xFFFF)
    x1, x0 = x >> half, x & low
    y1, y0 = y >> half, y & low
    middle = x1 * y0 + ((x0 * y0) >> half)
    return x1 * y1 + (middle >> half) + ((x0 * y1 + (middle & low)) >> half)
