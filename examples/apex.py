"""Ray actors play Gymnasium's CartPole and feed one learner, in the manner of Ape-X.

Each actor has a vector of environments, a writer for as many streams, and its own epsilon. It runs
the policy in NumPy, and gives each step its TD error as a first priority. The learner keeps the
buffer on disk, and publishes its weights on a Ray actor, the board.

Halfway through, the learner kills actor 0. Ray restarts that actor, whose writer then takes over
the same streams. `docs/how-to/ray.md` has the commands for one machine and for a cluster.
"""

import argparse
import collections
import contextlib
import itertools

import dqn_agent
import gymnasium as gym
import jax
import numpy as np
import ray
from dqn_agent import GAMMA, OBS_SCALE, VALUE_SCALE

import jaxbuf
import jaxbuf.ray

ENVS = 4  # For each actor.
ROLLOUT = 32
N_STEP = 3
BATCH = 128
SAMPLES_PER_INSERT = 16
UPDATES_PER_PUBLISH = 25
EXAMPLE = {"obs": np.zeros(4, np.float32), "action": 0, "reward": 0.0}


def q_values(params, obs):
    """Computes `dqn_agent.q_values` in NumPy, so that an actor starts no JAX backend."""
    x = obs / OBS_SCALE
    for layer in params[:-1]:
        x = np.maximum(x @ layer["w"] + layer["b"], 0)
    return VALUE_SCALE * (x @ params[-1]["w"] + params[-1]["b"])


def td_errors(params, rollout):
    """Returns the `[T, S]` n-step errors. A return stops early where the rollout does."""
    steps = rollout["steps"]
    next_value = q_values(params, rollout["final"]["obs"]).max(-1)
    target = steps["reward"] + GAMMA * next_value * ~rollout["terminated"]
    ended = rollout["terminated"] | rollout["truncated"]
    for _ in range(N_STEP - 1):
        longer = steps["reward"][:-1] + GAMMA * target[1:]
        target[:-1] = np.where(ended[:-1], target[:-1], longer)
    taken = np.take_along_axis(q_values(params, steps["obs"]), steps["action"][..., None], -1)
    return target - taken[..., 0]


@ray.remote
class Board:
    """Holds the newest weights for the actors, and the actors' results for the learner."""

    def __init__(self, params):
        self.params = params
        self.started = set()
        self.steps = collections.Counter()  # By an actor's number, and whether it was restarted.
        self.returns = collections.defaultdict(list)  # By an actor's number.

    def check_in(self, number):
        """Returns whether this actor has been here before, and so was restarted."""
        restarted = number in self.started
        self.started.add(number)
        return restarted

    def weights(self):
        return self.params

    def publish(self, params):
        """Takes new weights, and returns how many steps the actors have flushed."""
        self.params = params
        return self.steps

    def report(self, number, restarted, steps, returns):
        self.steps[number, restarted] += steps
        self.returns[number] += returns

    def results(self):
        return self.steps, self.returns


# After a crash, Ray starts the actor anew, and repeats `run` with a new copy of the writer.
@ray.remote(max_restarts=-1, max_task_retries=-1, scheduling_strategy="SPREAD")
class Actor:
    def __init__(self, number, epsilon):
        self.number = number
        self.epsilon = epsilon
        self.rng = np.random.default_rng()
        self.envs = gym.make_vec("CartPole-v1", ENVS)
        self.obs, _ = self.envs.reset()
        self.ended = np.zeros(ENVS, bool)
        self.totals = np.zeros(ENVS)

    def run(self, writer, board):
        """Plays until the hub closes, which makes the writer raise a `ConnectionError`."""
        restarted = ray.get(board.check_in.remote(self.number))
        while True:
            params = ray.get(board.weights.remote())
            returns = []
            calls = [self.step(params, returns) for _ in range(ROLLOUT)]
            rollout = jax.tree.map(lambda *x: np.stack(x), *calls)
            writer.extend(**rollout, priority=td_errors(params, rollout))
            writer.flush()  # It waits while the learner is behind, so the next weights are fresh.
            steps = int(rollout["mask"].sum())
            ray.get(board.report.remote(self.number, restarted, steps, returns))

    def step(self, params, returns):
        """Returns the arguments of `add` for one step. Ended episodes go into `returns`."""
        explores = self.rng.random(ENVS) < self.epsilon
        greedy = q_values(params, self.obs).argmax(-1)
        action = np.where(explores, self.rng.integers(2, size=ENVS), greedy)
        next_obs, reward, terminated, truncated, _ = self.envs.step(action)
        call = {
            "steps": {"obs": self.obs, "action": action, "reward": reward},
            "terminated": terminated,
            "truncated": truncated,
            "final": {"obs": next_obs},
            "mask": ~self.ended,  # After an episode's end, Gymnasium's step only resets.
        }
        self.obs = next_obs
        self.ended = terminated | truncated
        self.totals += reward
        returns += self.totals[self.ended].tolist()
        self.totals[self.ended] = 0
        return call


@jax.jit
def learn(agent, progress, batch):
    data = batch.data
    return dqn_agent.update(
        agent,
        progress,
        obs=data.first["obs"],
        action=data.first["action"],
        reward=data.reward,
        discount=data.discount,
        next_obs=data.next["obs"],
        weights=batch.weights(beta=0.4),
    )


def train(replay, epsilons, updates):
    """Runs an actor for each epsilon, and returns the board's results."""
    agent = dqn_agent.init(jax.random.key(0))
    board = Board.remote(jax.device_get(agent.params))
    with jaxbuf.ray.Hub(replay) as hub:
        actors = [Actor.remote(i, epsilon) for i, epsilon in enumerate(epsilons)]
        ray.get([actor.__ray_ready__.remote() for actor in actors])  # So that all start together.
        runs = [
            actor.run.remote(hub.writer(range(i * ENVS, (i + 1) * ENVS)), board)
            for i, actor in enumerate(actors)
        ]
        killed = False
        for update in itertools.count(1):
            batch = replay.sample(timeout=120)  # Without any actor, it would wait for ever.
            agent, errors = learn(agent, min(update / updates, 1.0), batch)
            replay.update_priorities(batch.index, errors)
            if update % UPDATES_PER_PUBLISH:
                continue
            ray.get(ray.wait(runs, timeout=0)[0])  # If an actor has raised, this raises too.
            steps = ray.get(board.publish.remote(jax.device_get(agent.params)))
            if not killed and update >= updates / 2 and steps[0, False]:
                ray.kill(actors[0], no_restart=False)
                killed = True
                print(f"Killed actor 0 at update {update:,}")
            # A very short run continues until the restarted actor has added steps.
            if update >= updates and steps[0, True]:
                break
    for run in runs:
        with contextlib.suppress(ConnectionError):
            ray.get(run)
    print(f"{update * BATCH:,} items sampled, and {len(replay):,} are in the buffer")
    return ray.get(board.results.remote())


def main(address, actors, updates, capacity, directory):
    epsilons = 0.4 ** np.linspace(1, 8, actors)
    streams = actors * ENVS
    buffer = jaxbuf.Buffer(
        capacity,
        streams=streams,
        view=jaxbuf.Transitions(N_STEP, gamma=GAMMA),
        sampler=jaxbuf.Prioritized(0.6),
        storage=jaxbuf.Disk(directory, device_steps=256 * streams),
    )
    pace = {"batch_size": BATCH, "samples_per_insert": SAMPLES_PER_INSERT, "min_items": 1000}
    # Ray comes first, because JAX warns if a process is forked once its backend has started.
    with (
        ray.init(address, include_dashboard=False),
        jaxbuf.ReplayBuffer(buffer, EXAMPLE, **pace) as replay,
    ):
        steps, returns = train(replay, epsilons, updates)
    print(f"Ray restarted actor 0, which then added {steps[0, True]:,} steps")
    for i, epsilon in enumerate(epsilons):
        print(
            f"Actor {i}, epsilon {epsilon:.4f}: {steps[i, False] + steps[i, True]:,} steps. "
            f"Mean return of its first 10 episodes: {np.mean(returns[i][:10]):.0f}, "
            f"and of its last 10: {np.mean(returns[i][-10:]):.0f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="local", help="a running cluster, such as auto")
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--updates", type=int, default=20_000)
    parser.add_argument("--capacity", type=int, default=160_000)
    parser.add_argument("--directory", default="runs/apex", help="a folder on a local disk")
    main(**vars(parser.parse_args()))
