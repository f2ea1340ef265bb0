"""Agents in training: the demo's beside Flashbax, and a pixel DQN on `Host` beside `Device`."""

import dataclasses
import pathlib
import sys
import tempfile
import warnings

import jax
import jax.numpy as jnp
from jax import lax

import jaxbuf
from benchmarks import loops
from benchmarks.harness import Row, case, race, scanned
from benchmarks.workloads import ATARI, episode_ends, pick

# The network of Mnih et al. (2015): three convolutions with their strides, and two dense layers.
_CONVOLUTIONS = (((8, 8, 4, 32), 4), ((4, 4, 32, 64), 2), ((3, 3, 64, 64), 1))
_DENSE = ((7 * 7 * 64, 512), (512, 6))


def demo() -> list[Row]:
    """One-step transitions, since Flashbax has no n-step ones. The buffers fill before timing."""
    import flashbax as fbx

    sys.path.insert(0, str(pathlib.Path(__file__).parent.parent / "examples"))
    import dqn_agent
    import dqn_cartpole as example

    def training(state, remember):
        def body(carry, key):
            agent, env_state, obs, state = carry
            act_key, env_key, sample_key = jax.random.split(key, 3)
            action = dqn_agent.act(agent, act_key, obs, 0.1)
            following, env_state, reward, *ends, info = example.step_envs(
                env_key, env_state, action
            )
            step = {"obs": obs, "action": action, "reward": reward}
            state, first, batch = remember(
                state, sample_key, step, *ends, info["final_observation"]
            )
            agent, _ = dqn_agent.update(
                agent, 0.5, obs=first["obs"], action=first["action"], **batch
            )
            return agent, env_state, following, state

        run = example.start(jax.random.key(0))
        runner = scanned(body, (run.agent, run.env_state, run.obs, state), 1000)
        for _ in range(example.CAPACITY // example.ENVS // 1000):
            runner()
        return runner

    def ours(storage):
        view = jaxbuf.Transitions(gamma=dqn_agent.GAMMA)
        buffer = jaxbuf.Buffer(example.CAPACITY, streams=example.ENVS, view=view, storage=storage)

        def remember(state, key, step, terminated, truncated, final):
            ends = {"terminated": terminated, "truncated": truncated, "final": {"obs": final}}
            state, batch = buffer.sample(buffer.add(state, step, **ends), key, example.BATCH)
            first, following, reward, discount, _ = batch.data
            return (
                state,
                first,
                {"reward": reward, "discount": discount, "next_obs": following["obs"]},
            )

        return training(buffer.init(example.EXAMPLE), remember)

    with warnings.catch_warnings(action="ignore"):
        flat = fbx.make_flat_buffer(example.CAPACITY, 1, example.BATCH, False, example.ENVS)

    def remember(state, key, step, terminated, truncated, final):
        state = flat.add(state, step | {"done": terminated | truncated})
        pair = flat.sample(state, key).experience
        discount = dqn_agent.GAMMA * ~pair.first["done"]
        rest = {
            "reward": pair.first["reward"],
            "discount": discount,
            "next_obs": pair.second["obs"],
        }
        return state, pair.first, rest

    with tempfile.TemporaryDirectory() as directory:
        theirs = flat.init(jax.tree.map(jnp.asarray, example.EXAMPLE | {"done": False}))
        disk = jaxbuf.Disk(directory, device_steps=example.CAPACITY // 10)
        runners = {"Device": ours(jaxbuf.Device()), "Disk": ours(disk)}
        times = race(runners | {"Flashbax": training(theirs, remember)})
    return [
        Row(f"DQN, `{name}`", times[name], "Flashbax", times["Flashbax"], target, unit="steps/s")
        for name, target in (("Device", 1), ("Disk", 0.9))
    ]


def _q_values(weights: list[jax.Array], frames: jax.Array) -> jax.Array:
    """`[B, 84, 84, 4]` to `[B, actions]`."""
    x = frames / 255
    for kernel, (_, stride) in zip(weights, _CONVOLUTIONS, strict=False):
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", dimension_numbers=layout)
        x = jax.nn.relu(x)
    return jax.nn.relu(x.reshape(len(x), -1) @ weights[-2]) @ weights[-1]


def pixel(capacity: int = 2**17, envs: int = 16, items: int = 32) -> list[Row]:
    """An iteration acts, adds, reads a batch that was drawn ahead and takes a gradient step.

    No environment runs, so the buffer's share of the time is larger than in real training. The
    frames are noise, which does not compress.
    """
    load = dataclasses.replace(ATARI, capacity=capacity)
    view = jaxbuf.Transitions(gamma=0.99, stack={"obs": 4})

    def loss(weights, target, transitions):
        first, following, reward, discount, _ = transitions
        wanted = jnp.sign(reward) + discount * _q_values(target, following["obs"]).max(-1)
        values = _q_values(weights, first["obs"])
        taken = values[jnp.arange(items), first["action"] % values.shape[-1]]
        return jnp.abs(taken - wanted).mean()

    def training(storage):
        buffer = jaxbuf.Buffer(capacity, streams=envs, view=view, storage=storage)

        def body(carry, key):
            state, drawn, weights, target, frames, pool, clock = carry
            step = pick(pool, clock)
            frames = jnp.concatenate([frames[..., 1:], step["obs"][..., None]], -1)
            step["action"] = _q_values(weights, frames).argmax(-1)
            state = buffer.add(state, step, terminated=episode_ends(clock, envs))
            state, following = buffer.draw(state, key, items)
            state, batch = buffer.read(state, drawn)
            gradients = jax.grad(loss)(weights, target, batch.data)
            weights = jax.tree.map(lambda x, slope: x - 1e-4 * slope, weights, gradients)
            return state, following, weights, target, frames, pool, clock + 1

        def network():
            shapes = (*(shape for shape, _ in _CONVOLUTIONS), *_DENSE)
            return [jax.nn.initializers.he_normal()(jax.random.key(0), x) for x in shapes]

        frames = jnp.zeros((envs, 84, 84, 4), jnp.uint8)
        carry = (
            *buffer.draw(loops.fill(buffer, load), jax.random.key(0), items),
            network(),
            network(),
            frames,
            load.pool(envs),
            jnp.int32(0),
        )
        return scanned(body, carry, 3 if jax.default_backend() == "cpu" else 500)

    with tempfile.TemporaryDirectory() as directory:
        storages = {
            "`Host`": jaxbuf.Host(device_steps=capacity // 20),
            "compressed `Disk`": jaxbuf.Disk(
                directory, device_steps=capacity // 20, compress="obs"
            ),
            "`Device`": jaxbuf.Device(),
        }
        times = race({name: training(storage) for name, storage in storages.items()}, 5)
    on_device = times.pop("`Device`")
    return [Row(f"pixel DQN, {x}", times[x], "`Device`", on_device, 1 / 1.1) for x in times]


case("training/demo", demo)
case("training/offloaded-pixel", pixel)
