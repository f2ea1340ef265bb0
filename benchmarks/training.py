"""The demo's agent, trained from a jaxbuf buffer and from a Flashbax one."""

import pathlib
import sys
import tempfile
import warnings

import jax
import jax.numpy as jnp

import jaxbuf
from benchmarks.harness import Row, case, race, scanned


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


case("training/demo", demo)
