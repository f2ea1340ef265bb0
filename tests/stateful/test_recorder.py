"""A `Recorder` stores the steps that its environment made, and joins no others.

Most tests use `Counter`, which keeps its own log of the rows that a buffer should have.
"""

import copy
import functools
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxbuf
from tests.support import ROOT

gym = pytest.importorskip("gymnasium")
Recorder = jaxbuf.gymnasium.Recorder
ResetNeeded = gym.error.ResetNeeded
MODES = ["NextStep", "SameStep", "Disabled"]
VIEW = jaxbuf.Transitions(gamma=0.5)


class Counter(gym.Env):
    """Observes a number that never repeats. Its episodes terminate and are truncated in turn."""

    observation_space = gym.spaces.Dict(
        count=gym.spaces.Box(0, 1e6, (1,)),
        pair=gym.spaces.Tuple([gym.spaces.Discrete(10**6), gym.spaces.Box(-1e6, 0, (2,))]),
    )
    action_space = gym.spaces.Tuple([gym.spaces.Box(0, 1e6, (1,)), gym.spaces.Discrete(2)])

    def __init__(self, length=3, reuses=False):
        self.metadata = {}
        self.length = length
        self.array = np.zeros(1, np.float32) if reuses else None
        self.count = 0
        self.episodes = 0
        self.log = []
        """The count, action, reward and kind of each row."""

    def observe(self):
        self.count += 1
        array = np.zeros(1, np.float32) if self.array is None else self.array
        array[0] = self.count
        return {"pair": (self.count, np.full(2, -self.count, np.float32)), "count": array}

    def cut(self):
        if self.log and self.log[-1][3] == "step":
            self.log[-1] = (*self.log[-1][:3], "truncated")

    def reset(self, *, seed=None, options=None):
        self.cut()
        self.time = 0
        self.episodes += 1
        return self.observe(), {}

    def step(self, action):
        if action[1] not in (0, 1):
            raise IndexError("no such action")
        self.time += 1
        reward = 0 if self.time == 1 else self.count / 2  # The first one is an integer.
        kind = "step" if self.time < self.length else ("truncated", "terminated")[self.episodes % 2]
        self.log.append((self.count, float(action[0][0]), reward, kind))
        if isinstance(action[0], np.ndarray):
            action[0][0] = 0  # Some environments clip an action in place.
        obs = self.observe()
        if kind != "step":
            self.log.append((self.count, 0, 0, "final"))
        return obs, reward, kind == "terminated", kind == "truncated", {}


def vector(mode="NextStep", lengths=(1, 3, 4)):
    makers = [functools.partial(Counter, length) for length in lengths]
    return gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=mode)


def replay_of(streams, view=VIEW, **options):
    return jaxbuf.ReplayBuffer(
        jaxbuf.Buffer(128 * (streams or 1), streams=streams, view=view, **options)
    )


def action_at(time, *envs):
    return np.full((*envs, 1), time + 1, np.float32), np.zeros(envs, int)


def spoil(tree):
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray):
            leaf[...] = 1


def rows_of(replay, stream=0):
    batches = list(replay.iter_rows(stream=stream, progress=False))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def log_of(replay, stream=0):
    """Returns a stream's rows in the form of `Counter.log`."""
    rows = rows_of(replay, stream)
    count = rows.data["obs"]["count"][:, 0]
    number, negative = rows.data["obs"]["pair"]
    assert (number == count).all() and (negative == -count[:, None]).all()
    flags = [rows.final, rows.terminated, rows.truncated]
    kind = np.select(flags, ["final", "terminated", "truncated"], "step")
    columns = count, rows.data["action"][0][:, 0], rows.data["reward"], kind
    return list(zip(*(x.tolist() for x in columns), strict=True))


def run_single(env, steps, resets_itself=False):
    for time in range(steps):
        obs, _, terminated, truncated, _ = env.step(action_at(time))
        spoil(obs)
        if (terminated or truncated) and not resets_itself:
            spoil(env.reset()[0])


def run_vector(envs, steps, mode="NextStep", **keywords):
    for time in range(steps):
        result = envs.step(action_at(time, envs.num_envs), **keywords)
        ended = result[2] | result[3]
        spoil(result[:4])
        if mode == "Disabled" and ended.any():
            spoil(envs.reset(options={"reset_mask": ended})[0])


@pytest.mark.parametrize("autoreset", [False, True])
@pytest.mark.parametrize("target", ["no streams", "one stream", "writer"])
@pytest.mark.quick_cases("no streams-False", "writer-True")
def test_a_single_environment(target, autoreset):
    replay = replay_of({"no streams": None, "one stream": 1, "writer": 3}[target])
    counter = Counter(reuses=True)
    inner = gym.Wrapper(gym.wrappers.Autoreset(counter)) if autoreset else counter
    env = Recorder(inner, replay.writer(range(2, 3)) if target == "writer" else replay)
    assert isinstance(env, Recorder) and isinstance(env, gym.Wrapper)
    for steps in (7, 3, 0, 4, 10):  # The resets fall in mid-episode, at its end and at its start.
        spoil(env.reset()[0])
        run_single(env, steps, autoreset)
    assert log_of(replay, 2 if target == "writer" else 0) == counter.log
    assert {row[3] for row in counter.log} == {"step", "terminated", "truncated", "final"}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("target", ["buffer", "writer"])
@pytest.mark.quick_cases("buffer-NextStep", "buffer-SameStep", "buffer-Disabled")
def test_a_vector_environment(target, mode):
    streams = range(3) if target == "buffer" else range(1, 6, 2)
    replay = replay_of(streams.stop)
    inner = vector(mode)
    envs = Recorder(inner, replay if target == "buffer" else replay.writer(streams))
    assert isinstance(envs, Recorder) and isinstance(envs, gym.vector.VectorWrapper)
    spoil(envs.reset()[0])
    for steps, mask in [(5, [0, 1, 0]), (2, [1, 0, 1]), (3, None), (1, [0, 0, 1]), (4, None)]:
        run_vector(envs, steps, mode)
        spoil(envs.reset(options=mask and {"reset_mask": np.array(mask, bool)})[0])
    run_vector(envs, 9, mode)
    assert [log_of(replay, i) for i in streams] == [env.log for env in inner.envs]


def test_a_vector_of_one_and_a_buffer_without_streams():
    replay = replay_of(None)
    inner = vector(lengths=[3])
    envs = Recorder(inner, replay)
    envs.reset()
    run_vector(envs, 9, priority=np.ones(1))
    assert log_of(replay) == inner.envs[0].log
    with pytest.raises(ValueError, match="first axis of size 1"):
        envs.step(action_at(0, 1), value=0.5)


def test_lists_and_jax_arrays():
    class OnDevice(gym.vector.VectorWrapper):
        def step(self, actions):
            return *jax.device_put(self.env.step(jax.device_get(actions))[:4]), {}

    replay = replay_of(3)
    inner = gym.vector.SyncVectorEnv([Counter] * 3)
    envs = Recorder(OnDevice(inner), replay)
    envs.reset()
    for time in range(6):
        envs.step([[[time + 1.0]] * 3, jax.device_put(np.zeros(3, int))])
    assert [log_of(replay, i) for i in range(3)] == [env.log for env in inner.envs]


def test_the_mode_survives_another_environment_that_shares_the_metadata():
    inner = vector("SameStep")
    inner.metadata["autoreset_mode"] = gym.vector.AutoresetMode.NEXT_STEP  # As the next one does.
    replay = replay_of(3)
    envs = Recorder(gym.wrappers.vector.DictInfoToList(inner), replay)
    envs.reset()
    run_vector(envs, 9)
    assert [log_of(replay, i) for i in range(3)] == [env.log for env in inner.envs]


@pytest.mark.parametrize("kind", ["vector_entry_point", "async"])
@pytest.mark.quick_cases("vector_entry_point")
def test_every_transition_obeys_cartpoles_law_of_motion(kind):
    """CartPole's own vector environment resets all its environments, whatever the mask says."""
    options = {"vector_kwargs": {"context": "spawn", "copy": False}} if kind == "async" else {}
    replay = replay_of(3)
    envs = Recorder(gym.make_vec("CartPole-v1", 3, kind, **options), replay)
    envs.reset(seed=0)
    for time, action in enumerate(np.random.default_rng(0).integers(2, size=(90, 3))):
        envs.step(action)
        if time == 40:
            envs.reset(options={"reset_mask": np.array([True, False, False])})
    envs.close()
    for stream in range(3):
        rows = rows_of(replay, stream)
        obs = rows.data["obs"]
        joined = (~rows.first)[1:]
        np.testing.assert_allclose(
            obs[1:, 0][joined], (obs[:-1, 0] + 0.02 * obs[:-1, 1])[joined], atol=1e-6
        )
        pushed_right = obs[1:, 1] > obs[:-1, 1]
        assert (pushed_right == rows.data["action"][:-1])[joined].all()
        assert joined.sum() > 80 and rows.final.sum() == rows.terminated.sum() > 0


@pytest.mark.full
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale(mode):
    ale = pytest.importorskip("ale_py.vector_env")
    options = {"img_height": 20, "img_width": 20, "noop_max": 0, "num_threads": 1}
    inner = ale.AtariVectorEnv(
        "pong", 2, max_num_frames_per_episode=100, autoreset_mode=mode, **options
    )
    replay = replay_of(2)
    with pytest.raises(ValueError, match="batch_size"):
        Recorder(ale.AtariVectorEnv("pong", 2, batch_size=1, **options), replay)
    envs = Recorder(inner, replay)
    envs.reset(seed=0)
    for _ in range(60):
        envs.step(np.array([2, 3]))
    rows = rows_of(replay, 1)
    obs = rows.data["obs"]
    follows = (obs[1:, :-1] == obs[:-1, 1:]).all(axis=(1, 2, 3))
    assert (follows == ~rows.first[1:]).all()
    assert rows.final.sum() == 2 and rows.data["reward"].dtype == np.float32


def test_steps_drops_final_observations_and_extras_are_stored():
    replay = replay_of(3, jaxbuf.Steps())
    inner = vector("SameStep")
    envs = Recorder(inner, replay)
    obs, _ = envs.reset()
    for time in range(6):
        # The environment overwrites `obs` as it steps.
        extras = {"seen": obs["count"], "more": {"time": jax.device_put(np.full(3, time))}}
        obs = envs.step(action_at(time, 3), **extras)[0]
    assert log_of(replay, 1) == [row for row in inner.envs[1].log if row[3] != "final"]
    data = rows_of(replay, 1).data
    assert (data["seen"] == data["obs"]["count"]).all()
    assert data["more"]["time"].tolist() == list(range(6))
    with pytest.raises(TypeError, match=r"itself stores \['reward'\]"):
        envs.step(action_at(0, 3), reward=np.ones(3))


@pytest.mark.parametrize("kind", ["vector", "single"])
@pytest.mark.quick_cases("vector")
def test_priorities(kind):
    shape = (3,) if kind == "vector" else ()
    sampler = jaxbuf.Prioritized(alpha=1.0)
    replay = replay_of(3, jaxbuf.Steps(), sampler=sampler)
    if kind == "vector":
        env = Recorder(vector("SameStep"), replay)
    else:
        env = Recorder(Counter(4), replay.writer(range(1)))
    env.reset()
    env.step(action_at(0, *shape), priority=2.0)
    for time in range(1, 4):
        env.step(action_at(time, *shape), priority=lambda next_obs, *_: next_obs["count"][..., 0])
    batch = jax.device_get(replay.sample(64))
    share = batch.probability / (batch.data["obs"]["count"][:, 0] + 1)
    np.testing.assert_allclose(share, share[0], rtol=1e-3)


@pytest.mark.parametrize("failing", range(1, 5))
@pytest.mark.parametrize("mode", ["single", *MODES])
def test_no_step_is_joined_to_the_one_before_a_failed_add(mode, failing):
    shape = () if mode == "single" else (3,)
    inner = Counter() if mode == "single" else vector(mode)
    counters = [inner] if mode == "single" else inner.envs
    replay = replay_of(None if mode == "single" else 3)
    env = Recorder(inner, replay)
    env.reset()
    for time in range(9):
        if time == failing:
            lengths = [len(counter.log) for counter in counters]
            with pytest.raises(ValueError, match="unexpected 'surprise'"):
                env.step(action_at(time, *shape), surprise=np.ones(shape))
            for counter, length in zip(counters, lengths, strict=True):
                del counter.log[length:]
                counter.cut()
        else:
            env.step(action_at(time, *shape))
        ended = np.array([counter.time == counter.length for counter in counters])
        if mode in ("single", "Disabled") and ended.any():
            env.reset(options={"reset_mask": ended})
    assert [log_of(replay, i) for i in range(len(counters))] == [x.log for x in counters]


def test_a_step_that_needs_a_reset_is_refused():
    replay = replay_of(None)
    counter = Counter()
    # This time limit ends episodes that `Autoreset` does not know of.
    env = Recorder(gym.wrappers.TimeLimit(gym.wrappers.Autoreset(counter), 2), replay)
    with pytest.raises(ResetNeeded, match="not been reset"):
        env.step(action_at(0))
    env.reset()
    run_single(env, 2, resets_itself=True)
    with pytest.raises(ResetNeeded, match="episode has ended"):
        env.step(action_at(0))
    assert counter.time == 2

    env = Recorder(Counter(1), replay)
    env.reset()
    env.step(action_at(0))
    with pytest.raises(ResetNeeded, match="episode has ended"):
        env.step(action_at(0))

    envs = Recorder(vector("Disabled"), replay_of(3))
    envs.reset()
    run_vector(envs, 1)
    with pytest.raises(ResetNeeded, match=r"environments \[0\] have ended"):
        run_vector(envs, 1)


def test_an_environment_that_raises_needs_a_full_reset():
    replay = replay_of(3)
    inner = vector(lengths=(9, 9, 9))
    envs = Recorder(inner, replay)
    envs.reset()
    run_vector(envs, 2)
    with pytest.raises(IndexError):
        envs.step((np.ones((3, 1), np.float32), np.array([0, 7, 0])))
    del inner.envs[0].log[-1]  # Only this one has stepped.
    envs.reset(options={"reset_mask": np.array([False, True, False])})
    with pytest.raises(ResetNeeded, match="raised an error"):
        run_vector(envs, 1)
    envs.reset()
    run_vector(envs, 2)
    assert [log_of(replay, i) for i in range(3)] == [env.log for env in inner.envs]


@pytest.mark.parametrize("kind", ["vector", "single"])
def test_a_new_recorder_does_not_continue_earlier_episodes(kind):
    replay = replay_of(3 if kind == "vector" else None)
    for _ in range(2):
        env = Recorder(vector() if kind == "vector" else Counter(), replay)
        env.reset()
        (run_vector if kind == "vector" else run_single)(env, 2)
    kinds = [row[3] for row in log_of(replay, 1 if kind == "vector" else 0)]
    assert kinds == ["step", "truncated", "step", "step"]


def test_a_deep_copy_records_into_its_own_buffer():
    replay = replay_of(None)
    env = Recorder(Counter(), replay)
    env.reset()
    twin, its_replay = copy.deepcopy((env, replay))
    run_single(twin, 4)
    assert log_of(its_replay) == twin.unwrapped.log and replay.size() == 0


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"environments is 3 .* streams is 1\. .*streams=3"):
        Recorder(vector(), replay_of(None))
    with pytest.raises(ValueError, match=r"environments is 1 .* streams is 3"):
        Recorder(Counter(), replay_of(3))
    with pytest.raises(ValueError, match="range of length 3"):
        Recorder(vector(), replay_of(3).writer(range(2)))
    with pytest.raises(TypeError, match=r"ReplayBuffer\(buffer\).*got Buffer"):
        Recorder(Counter(), jaxbuf.Buffer(8))
    with pytest.raises(TypeError, match=r"`env` must be .*got ReplayBuffer"):
        Recorder(replay_of(None), Counter())
    wordy = Counter()
    wordy.observation_space = gym.spaces.Dict(mission=gym.spaces.Text(9))
    with pytest.raises(TypeError, match="observation space has a Text"):
        Recorder(wordy, replay_of(None))
    envs = Recorder(vector(), replay_of(3))
    with pytest.raises(ValueError, match=r"bool array of shape \(3,\)"):
        envs.reset(options={"reset_mask": np.array([0, 2])})


def test_a_vector_environment_that_declares_no_mode_or_a_wrong_one():
    inner = gym.make_vec("CartPole-v1", 3, max_episode_steps=1)
    inner.metadata = {}
    with pytest.raises(ValueError, match="does not say when it resets"):
        Recorder(inner, replay_of(3))
    wrapper = gym.vector.VectorWrapper(inner)
    wrapper.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    envs = Recorder(wrapper, replay_of(3))
    envs.reset()
    with pytest.raises(ValueError, match="final_obs"):
        envs.step(np.zeros(3, int))


WITHOUT_BACKEND = """
import sys
import types

import jax._src.xla_bridge
import jaxbuf

sys.modules["gymnasium"] = None
try:
    jaxbuf.gymnasium
except ModuleNotFoundError as error:
    print(error)
del sys.modules["gymnasium"]

import gymnasium

steps = []
writer = types.SimpleNamespace(
    streams=range(1), takes_final=True, truncate=id, add=lambda step, **_: steps.append(step)
)
for env in gymnasium.make("CartPole-v1"), gymnasium.make_vec("CartPole-v1"):
    env = jaxbuf.gymnasium.Recorder(env, writer)
    env.reset()
    env.step(env.action_space.sample(), value=env.action_space.sample())
assert len(steps) == 2 and not jax._src.xla_bridge.backends_are_initialized()
"""


def test_it_names_its_extra_and_starts_no_backend():
    command = [sys.executable, "-c", WITHOUT_BACKEND]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "jaxbuf[gymnasium]" in result.stdout


def test_a_restore_does_not_join_the_saved_episode_to_the_running_one():
    replay = jaxbuf.ReplayBuffer(jaxbuf.Buffer(100, view=VIEW))
    env = Recorder(gym.make("Pendulum-v1"), replay)
    env.reset(seed=0)
    env.step(np.ones(1, np.float32))
    saved = replay.get_state()
    env.step(np.ones(1, np.float32))
    replay.set_state(saved)
    env.step(np.ones(1, np.float32))
    assert [x.truncated.tolist() for x in replay.iter_episodes()] == [[True], [False]]
    assert copy.deepcopy(replay).size() == 2
