"""Wrote the checkpoints in `format-1`, which every later jaxbuf must open. Never rewrite those.

For a new format version:
`python -m tests.checkpoint.stored.write tests/checkpoint/stored/format-N`.
"""

import json
import pathlib
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import jaxbuf

STREAMS, ROWS, STEPS = 2, 12, 15
KINDS = {
    "device": {"view": jaxbuf.Transitions(1, gamma=0.5), "sampler": jaxbuf.Prioritized(1.0, eps=0)},
    "host": {"view": jaxbuf.Slices(2, cross_episodes=True), "sampler": jaxbuf.Online(None)},
    "disk": {"view": jaxbuf.Steps(), "sampler": jaxbuf.WithoutReplacement()},
}


def storage_of(name, directory):
    return {
        "device": jaxbuf.Device(),
        "host": jaxbuf.Host(device_steps=16),
        "disk": jaxbuf.Disk(directory, device_steps=16, resident=["reward"]),
    }[name]


def buffer_of(kind, storage):
    return jaxbuf.Buffer(STREAMS * ROWS, streams=STREAMS, storage=storage, **KINDS[kind])


def step(name):
    """Step t of stream s has the name 100 (s + 1) + t, and its closing row 1000 more."""
    name = np.asarray(name, np.int32)
    obs = np.stack([name % 100, name // 100], -1).astype(jnp.bfloat16)
    return {"name": name, "obs": obs, "reward": (name / 4).astype(np.float32)}


def fill(kind, buffer):
    """The state, and the names that were drawn from it."""
    time = np.arange(STEPS)[:, None].repeat(STREAMS, 1)
    names = time + np.array([100, 200])
    final = {leaf: step(names + 1000)[leaf] for leaf in ("name", "obs")}
    state = buffer.extend(
        buffer.init(step(0)),
        step(names),
        terminated=time == 7,
        truncated=time == 11,
        final=final if kind == "device" else None,
    )
    if kind == "device":
        state, batch = buffer.sample(state, jax.random.key(0), 256)
        priorities = batch.data.first["name"].astype(np.float32)
        return buffer.update_priorities(state, batch.index, priorities), []
    state, batch = buffer.sample(state, jax.random.key(0), 3)
    return state, batch.data["name"].tolist()


def main(folder):
    drawn = {}
    with tempfile.TemporaryDirectory() as directory:
        for kind in KINDS:
            buffer = buffer_of(kind, storage_of(kind, directory))
            state, drawn[kind] = fill(kind, buffer)
            jaxbuf.save(folder / kind, buffer, state)
            buffer.close(state)
            for name in ("_CHECKPOINT_METADATA", "commit_success.txt"):  # Orbax's time and path.
                (folder / kind / name).unlink(missing_ok=True)
    (folder / "drawn.json").write_text(json.dumps(drawn) + "\n")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
