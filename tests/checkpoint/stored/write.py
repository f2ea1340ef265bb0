"""Wrote the checkpoints beside it, which every later jaxbuf must open. Never rewrite those.

For a new format version:
`python -m tests.checkpoint.stored.write tests/checkpoint/stored/format-N`.
"""

import functools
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

# Since format 2: further checkpoints, each with the kind whose steps it holds.
MORE = {"host_packed": "host", "disk_packed": "device", "disk_lanes": "disk"}
LANES = 2

# Since format 3.
WINDOWS = jaxbuf.Windows({"frame": [-1, 0], "name": [2, 0]}, fill="zeros", final=["frame"])
NO_REWARD = jaxbuf.Transitions(gamma=0.5, reward=None)
FRAMES = np.where(np.arange(300) == np.arange(256)[:, None], 255, np.arange(300) * 37 % 251)
FRAMES = FRAMES.astype(np.uint8)


def storage_of(name, directory):
    packed = {"device_steps": 16, "compress": ["obs"], "writable": ["reward"]}
    return {
        "host_packed": jaxbuf.Host(**packed),
        "disk_packed": jaxbuf.Disk(directory, **packed),
        "disk_lanes": jaxbuf.Disk(directory, device_steps=16),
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


def wide_steps(name):
    """Steps with two leaves that are large enough for files of their own."""
    name = np.asarray(name, np.int32)
    line = np.arange(260)
    frame = np.where(line == name[..., None], 255, line * 37 % 251).astype(np.uint8)
    return {"frame": frame, "name": name, "packed": frame[..., ::-1]}


def wide_buffer(directory):
    storage = jaxbuf.Disk(directory, device_steps=8, compress=["packed"])
    return jaxbuf.Buffer(2 * ROWS, storage=storage)


def write_wide(folder):
    with tempfile.TemporaryDirectory() as directory:
        buffer = wide_buffer(directory)
        state = buffer.extend(buffer.init(wide_steps(0)), wide_steps(range(2 * STEPS)))
        save(folder / "disk_wide", buffer, state)


def write_since_3(folder):
    """Two views that format 3 added, deltas, and a `ReplayBuffer` from before its first step."""
    with tempfile.TemporaryDirectory() as directory:
        buffer = jaxbuf.Buffer(
            len(FRAMES),
            view=WINDOWS,
            storage=jaxbuf.Disk(directory, device_steps=128, compress=["frame"]),
        )
        name = np.arange(len(FRAMES), dtype=np.int32)
        state = buffer.init({"frame": FRAMES[0], "name": 0})
        state = buffer.extend(state, {"frame": FRAMES, "name": name}, truncated=name % 64 == 63)
        save(folder / "disk_windows", buffer, state)
    buffer = jaxbuf.Buffer(4, view=NO_REWARD)
    state = buffer.extend(buffer.init(0), np.arange(3), terminated=np.arange(3) == 2)
    save(folder / "no_reward", buffer, state)
    jaxbuf.ReplayBuffer(jaxbuf.Buffer(4), seed=7).save(folder / "no_steps")
    forget_time_and_path(folder / "no_steps")


def save(path, buffer, state):
    jaxbuf.save(path, buffer, state)
    buffer.close(state)
    forget_time_and_path(path)


def forget_time_and_path(path):
    for name in ("_CHECKPOINT_METADATA", "commit_success.txt"):  # Orbax's time and path.
        (path / name).unlink(missing_ok=True)


def main(folder):
    drawn = {}
    with tempfile.TemporaryDirectory() as directory:
        for saved, kind in (dict(zip(KINDS, KINDS, strict=True)) | MORE).items():
            buffer = buffer_of(kind, storage_of(saved, directory))
            state, drawn[kind] = fill(kind, buffer)
            if saved == "disk_lanes":  # The second lane has one more step in each stream.
                add = functools.partial(buffer.add, state, step([115, 215]))
                more = np.arange(LANES)[:, None].repeat(STREAMS, 1) > 0
                state = jax.jit(jax.vmap(lambda mask, add=add: add(mask=mask)))(more)
            save(folder / saved, buffer, state)
    write_wide(folder)
    write_since_3(folder)
    (folder / "drawn.json").write_text(json.dumps(drawn) + "\n")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
