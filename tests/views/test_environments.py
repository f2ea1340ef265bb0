"""Every sampled transition is one that a real environment made, and every one is sampled.

The calls are those of docs/how-to/environments.md. CartPole's law of motion tells a step from a
reset.
"""

import collections
import re

import jax
import numpy as np
import pytest

import jaxbuf
from tests.support import ROOT
from tests.support.numbered import key

STREAMS, STEPS, LIMIT, N, GAMMA = 3, 120, 18, 3, 0.5
BUFFER = jaxbuf.Buffer(
    500,
    streams=STREAMS,
    view=jaxbuf.Transitions(N, gamma=GAMMA),
    sampler=jaxbuf.WithoutReplacement(),
)
EXAMPLE = {"obs": np.zeros(4, np.float32), "action": 0, "reward": 0.0}


def assert_holds_exactly(state, logs):
    """Each log lists one environment's (obs, action, reward, next obs, terminated, truncated)."""
    expected = set()
    for log in logs:
        for t, (obs, action, _, following, *_) in enumerate(log):
            assert following[0] == pytest.approx(obs[0] + 0.02 * obs[1], abs=1e-6), "a reset"
            total = 0.0
            for k, (_, _, reward, following, terminated, truncated) in enumerate(log[t : t + N]):
                total += GAMMA**k * float(reward)
                if terminated or truncated or (k == N - 1 and t + N < len(log)):
                    discount = 0.0 if terminated else GAMMA ** (k + 1)
                    expected.add((obs.tobytes(), int(action), following.tobytes(), total, discount))
                    break
    batch = jax.device_get(BUFFER.sample(state, key(), 500)[1])
    first, following, reward, discount, _ = jax.tree.map(lambda x: x[batch.mask], batch.data)
    observations = ([x.tobytes() for x in step["obs"]] for step in (first, following))
    columns = next(observations), first["action"].tolist(), next(observations)
    assert set(zip(*columns, reward.tolist(), discount.tolist(), strict=True)) == expected
    assert batch.terminated.any() and batch.truncated.any()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasium(mode):
    gym = pytest.importorskip("gymnasium")

    class Logged(gym.Wrapper):
        def reset(self, **options):
            self.obs, info = self.env.reset(**options)
            return self.obs, info

        def step(self, action):
            result = self.env.step(action)
            self.log.append((self.obs, action, result[1], result[0], *result[2:4]))
            self.obs = result[0]
            return result

    def make():
        env = Logged(gym.make("CartPole-v1", max_episode_steps=LIMIT))
        env.log = []
        return env

    envs = gym.vector.SyncVectorEnv([make] * STREAMS, autoreset_mode=mode)
    state, rng = BUFFER.init(EXAMPLE), np.random.default_rng(0)
    (obs, _), done = envs.reset(seed=0), np.zeros(STREAMS, bool)
    for _ in range(STEPS):
        action = rng.integers(2, size=STREAMS)
        next_obs, reward, terminated, truncated, info = envs.step(action)
        final = next_obs.copy()
        if mode == "SameStep":
            for i in np.flatnonzero(terminated | truncated):
                final[i] = info["final_obs"][i]
        state = BUFFER.add(
            state,
            {"obs": obs, "action": action, "reward": reward},
            terminated=terminated,
            truncated=truncated,
            final={"obs": final},
            mask=~done if mode == "NextStep" else None,
        )
        obs, done = next_obs, terminated | truncated
    assert_holds_exactly(state, [env.log for env in envs.envs])


@pytest.mark.parametrize("kind", ["Box", "Dict", "Tuple"])
def test_the_same_step_recipe_as_the_page_has_it(kind):
    gym = pytest.importorskip("gymnasium")
    box = gym.spaces.Box(-100, 100, ())
    space, observe = {
        "Box": (box, lambda t: t),
        "Dict": (gym.spaces.Dict(a=box, b=box), lambda t: collections.OrderedDict(b=-t, a=t)),
        "Tuple": (gym.spaces.Tuple([box, box]), lambda t: (t, -t)),
    }[kind]

    class Counter(gym.Env):
        observation_space = space
        action_space = gym.spaces.Discrete(1)

        def __init__(self, length):
            self.length = length

        def reset(self, **options):
            self.time = np.float32(0)
            return observe(self.time), {}

        def step(self, action):
            self.time += 1
            return observe(self.time), 0.0, False, self.time == self.length, {}

    page = (ROOT / "docs" / "how-to" / "environments.md").read_text()
    recipe = re.search(r"same-step autoreset\n.*?```py\n(.*?)```", page, re.DOTALL)[1]
    makers = [lambda: Counter(2), lambda: Counter(3)]
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
    buffer = jaxbuf.Buffer(16, streams=2, view=jaxbuf.Slices(1))
    names = {"np": np, "envs": envs, "buffer": buffer, "action": np.zeros(2, int)}
    names["state"] = buffer.init({"obs": space.sample(), "action": 0, "reward": 0.0})
    names["obs"] = envs.reset()[0]
    for _ in range(4):
        exec(recipe, names)
    found = [jax.tree.leaves(x.data["obs"])[0].tolist() for x in buffer.iter_rows(names["state"])]
    assert found == [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 0]]


def test_gymnax(lenient):
    gymnax = pytest.importorskip("gymnax")
    env, params = gymnax.make("CartPole-v1")
    if not hasattr(env, "is_truncated"):
        pytest.skip("needs gymnax 1.1, which tells truncation from termination")
    params = params.replace(max_steps_in_episode=LIMIT)
    step = jax.vmap(env.step, (0, 0, 0, None))

    def act(carry, key):
        state, obs, env_state = carry
        keys = jax.random.split(key, STREAMS)
        action = jax.random.randint(key, (STREAMS,), 0, 2)
        next_obs, env_state, reward, terminated, truncated, info = step(
            keys, env_state, action, params
        )
        state = BUFFER.add(
            state,
            {"obs": obs, "action": action, "reward": reward},
            terminated=terminated,
            truncated=truncated,
            final={"obs": info["final_observation"]},
        )
        made = obs, action, reward, info["final_observation"], terminated, truncated
        return (state, next_obs, env_state), made

    obs, env_state = jax.vmap(env.reset, (0, None))(jax.random.split(key(), STREAMS), params)
    start = BUFFER.init(EXAMPLE), obs, env_state
    (state, *_), log = jax.lax.scan(act, start, jax.random.split(key(1), STEPS))
    log = jax.device_get(log)
    logs = [list(zip(*(x[:, i] for x in log), strict=True)) for i in range(STREAMS)]
    assert_holds_exactly(state, logs)
