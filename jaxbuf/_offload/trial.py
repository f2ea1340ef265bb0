"""A short run that makes every kind of call to the host, so that two paths can be compared."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

STORAGE_OPTIONS: dict[str, Any] = {
    "device_steps": 64,
    "compress": ["frame"],
    "writable": ["latent"],
}
_STREAMS = 4
_ROWS = 64


def _steps(time: Array) -> dict[str, Array]:
    number = time * _STREAMS + jnp.arange(_STREAMS, dtype=np.int32)
    pixel = jnp.arange(300, dtype=np.int32)[None]
    frame = jnp.where(pixel == number[:, None] % 300, 255, pixel * 37 % 251)
    reward = (number % 8).astype(np.float32)  # Sums of these are exact in any order.
    return {"number": number, "frame": frame.astype(np.uint8), "reward": reward, "latent": number}


def batches(storage: Any) -> list[bytes]:
    """Returns the bytes of all that the run samples from a storage with `STORAGE_OPTIONS`."""
    import jaxbuf  # Only here, since the package imports this module.

    view = jaxbuf.Transitions(2, gamma=0.5, stack={"frame": 2})
    buffer = jaxbuf.Buffer(_STREAMS * _ROWS, streams=_STREAMS, view=view, storage=storage)

    def iteration(carry: tuple[Any, Any], time: Array) -> tuple[tuple[Any, Any], Any]:
        state, drawn = carry
        turn = time + jnp.arange(_STREAMS, dtype=np.int32)
        state = buffer.add(state, _steps(time), terminated=turn % 13 == 0, mask=turn % 5 > 0)
        state, following = buffer.draw(state, jax.random.key(time), 32)
        state, batch = buffer.read(state, drawn)
        state = buffer.update(state, batch.index, {"latent": batch.data.first["latent"] + 1})
        return (state, following), (batch.data, batch.mask)

    @jax.jit
    def run(state: Any) -> tuple[Any, Any]:
        carry = buffer.draw(state, jax.random.key(0), 32)
        (state, _), found = lax.scan(iteration, carry, jnp.arange(3 * _ROWS, dtype=np.int32))
        return state, found

    shapes = jax.eval_shape(_steps, jax.ShapeDtypeStruct((), np.int32))
    empty = buffer.init({x: jax.ShapeDtypeStruct(y.shape[1:], y.dtype) for x, y in shapes.items()})
    try:
        return [x.tobytes() for x in jax.device_get(jax.tree.leaves(run(empty)[1]))]
    finally:
        buffer.close(empty)
