"""Many seeds under vmap, and a sharded buffer beside independent ones."""

import dataclasses
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxbuf
from benchmarks import loops
from benchmarks.compiled import limit, sized
from benchmarks.harness import Row, Runner, case, race, scanned
from benchmarks.loops import Loop, Work
from benchmarks.workloads import VECTOR

SEEDS = 8


def _mapped(loop: Loop, wrap, lanes: int) -> Runner:
    carry = jax.tree.map(lambda x: jnp.stack([x] * lanes), loop.start())
    return scanned(loop.body, carry, 1000, wrap, (lanes,))


def _vmapped(loop):
    return jax.jit(jax.vmap(loop), donate_argnums=0)


def seeds() -> list[Row]:
    work = sized(Work(VECTOR), VECTOR.capacity // SEEDS)
    runners = {x.__name__: _mapped(x(work), _vmapped, SEEDS) for x in (loops.ours, loops.flashbax)}
    times = race(runners | {"limit": limit(Work(VECTOR, streams=128 * SEEDS, items=256 * SEEDS))})
    title = f"vector: `vmap` over {SEEDS} seeds"
    return [Row(title, times["ours"], "Flashbax", times["flashbax"], 1, times["limit"])]


def offloaded_seeds() -> list[Row]:
    """Each seed has 2^18 rows, of which 5% are on the device."""
    work = sized(Work(VECTOR), VECTOR.capacity // 4)
    with tempfile.TemporaryDirectory() as directory:
        disk, runners = jaxbuf.Disk(directory, device_steps=work.load.capacity // 20), {}
        for storage in (disk, jaxbuf.Device()):
            loop = loops.ours(work, storage=storage)
            carry = jax.jit(jax.vmap(lambda _, loop=loop: loop.start()))(np.arange(SEEDS))
            runners[type(storage).__name__] = scanned(loop.body, carry, 300, _vmapped, (SEEDS,))
        times = race(runners, 7)
    title = f"vector: `Disk` under `vmap` over {SEEDS} seeds, warm"
    return [Row(title, times["Disk"], "`Device`", times["Device"], 1 / 3)]


def sharded() -> list[Row]:
    if jax.device_count() < 2:
        return []
    mesh, each = Mesh(np.array(jax.devices()[:2]), ("data",)), Work(VECTOR)
    both = dataclasses.replace(sized(each, 2 * VECTOR.capacity), streams=256, items=512)
    split = NamedSharding(mesh, PartitionSpec("data"))
    loop = loops.ours(both, sharding=split)
    state, batch, pool, clock = loop.start()
    pool = jax.device_put(pool, NamedSharding(mesh, PartitionSpec(None, "data")))
    carry = (state, jax.device_put(batch, split), pool, clock)
    alone = _mapped(loops.ours(each), lambda loop: jax.pmap(loop, donate_argnums=0), 2)
    times = race({"ours": scanned(loop.body, carry, 1000), "pmap": alone, "limit": limit(each)})
    title = "vector: sharded over 2 devices"
    return [Row(title, times["ours"], "2 under `pmap`", times["pmap"], 1 / 1.3, times["limit"])]


case("loop/seeds", seeds)
case("loop/offloaded-seeds", offloaded_seeds)
case("loop/sharded", sharded)
