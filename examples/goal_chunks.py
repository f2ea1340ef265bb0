"""Goal-conditioned behaviour cloning with action chunks, from a dataset on disk.

    python examples/goal_chunks.py

A point wanders through a maze with no aim, and its steps are recorded. The policy learns which
actions came next, given a position and a later position of the same episode. It is then asked to
reach goals, most of which are behind a wall. It predicts several actions at once, and executes
all of them before it looks at its position again.
"""

import argparse
import functools
import itertools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxbuf

# The maze is the square from -1 to 1. A wall rises from the bottom, and leaves a gap at the top.
WALL_HALF_WIDTH, WALL_TOP = 0.1, 0.4
SPEED, GOAL_RADIUS = 0.1, 0.1
EPISODES, EPISODE_STEPS = 1000, 200
CHUNK = 4  # Actions that the policy predicts at once.
HORIZON = 50  # A training goal is at most this many steps ahead.
BATCH, UPDATES_PER_ROUND = 256, 250
TASKS, TASK_CHUNKS = 200, 15


def is_free(position):
    x, y = position[..., 0], position[..., 1]
    in_wall = (jnp.abs(x) < WALL_HALF_WIDTH) & (y < WALL_TOP)
    return ~in_wall & (jnp.abs(position) < 1).all(axis=-1)


def move(position, action):
    """Takes one step in the action's direction, or stays in place if a wall is in the way."""
    length = jnp.linalg.norm(action, axis=-1, keepdims=True)
    after = position + SPEED * action / jnp.maximum(length, 1e-6)
    return jnp.where(is_free(after)[..., None], after, position)


def random_positions(key, count):
    """Positions to the left and to the right of the wall."""
    x, y = jax.random.uniform(key, (2, count), minval=-0.9, maxval=0.9)
    return jnp.stack([0.2 * jnp.sign(x) + 0.75 * x, y], axis=1)


def play(key):
    """Episodes in which the heading drifts at random, and is drawn anew in front of a wall."""

    def step(carry, noise):
        position, heading = carry
        drift, new_heading = noise
        action = jnp.stack([jnp.cos(heading), jnp.sin(heading)], axis=1)
        after = move(position, action)
        heading = jnp.where(is_free(after + SPEED * action), heading + drift, new_heading)
        return (after, heading), {"obs": position, "action": action}

    keys, shape = jax.random.split(key, 3), (EPISODE_STEPS + 1, EPISODES)
    drift = 0.2 * jax.random.normal(keys[0], shape)
    headings = jax.random.uniform(keys[1], shape, maxval=2 * np.pi)
    start = (random_positions(keys[2], EPISODES), headings[0])
    return jax.lax.scan(step, start, (drift[1:], headings[1:]))[1]


def record(buffer, key):
    """A state that holds one episode of play in each stream."""
    replay = buffer.init({"obs": jnp.zeros(2), "action": jnp.zeros(2)})
    last = jnp.zeros((EPISODE_STEPS, EPISODES), bool).at[-1].set(True)
    return buffer.extend(replay, play(key), truncated=last)


def sample_with_goals(buffer, replay, key):
    """A batch of action chunks, and for each a later position of the same episode."""
    batch_key, goal_key = jax.random.split(key)
    replay, batch = buffer.sample(replay, batch_key, BATCH)
    ahead = jax.random.randint(goal_key, (BATCH,), 1, HORIZON + 1)
    later = buffer.shift(replay, batch.index, ahead)  # It stops at the end of the episode.
    replay, goals = buffer.read(replay, later, view=jaxbuf.Steps(), leaves=["obs"])
    return replay, batch, goals.data["obs"]


def init_network(key):
    shapes = list(itertools.pairwise([4, 64, 64, 2 * CHUNK]))
    keys, init = jax.random.split(key, len(shapes)), jax.nn.initializers.lecun_normal()
    return [(init(k, s), jnp.zeros((1, s[1]))) for k, s in zip(keys, shapes, strict=True)]


def policy(params, position, goal):
    """The next actions, of shape `[B, CHUNK, 2]`."""
    x = jnp.concatenate([position, goal], axis=1)
    for weights, bias in params[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    weights, bias = params[-1]
    return (x @ weights + bias).reshape(-1, CHUNK, 2)


def loss(params, batch, goal):
    error = optax.squared_error(policy(params, batch.data["obs"], goal), batch.data["action"])
    # Past the end of an episode, a chunk repeats the last action. Those copies must not count.
    return jnp.mean(error.sum(axis=-1), where=batch.inside["action"])


def evaluate(act, key):
    """Runs `act(position, goal)` on random tasks. Returns the paths, the goals and the arrivals."""
    start, goal = (random_positions(k, TASKS) for k in jax.random.split(key))
    # The goal is always on the other side.
    goal = goal.at[:, 0].set(-jnp.sign(start[:, 0]) * jnp.abs(goal[:, 0]))

    def arrived(position):
        return jnp.linalg.norm(position - goal, axis=1) < GOAL_RADIUS

    def step(position, action):
        after = jnp.where(arrived(position)[:, None], position, move(position, action))
        return after, position

    def run_chunk(position, _):
        return jax.lax.scan(step, position, act(position, goal).swapaxes(0, 1))

    end, paths = jax.lax.scan(run_chunk, start, length=TASK_CHUNKS)
    return paths.reshape(-1, TASKS, 2), goal, arrived(end)


def head_straight(position, goal):
    """The baseline, which ignores the wall."""
    return jnp.repeat((goal - position)[:, None], CHUNK, axis=1)


def plot(path, rates, baseline, paths, goals):
    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(5, 4))
    left.plot(UPDATES_PER_ROUND * np.arange(len(rates)), rates, marker="o", label="the policy")
    left.axhline(baseline, color="0.4", linestyle="--", label="heading straight for the goal")
    left.set(xlabel="updates", ylabel="success rate", ylim=(0, 1.02), title=f"{TASKS} tasks")
    left.legend(loc="center right")
    right.fill_between([-WALL_HALF_WIDTH, WALL_HALF_WIDTH], -1, WALL_TOP, color="0.3")
    for task in range(6):
        right.plot(*paths[:, task].T, color=f"C{task}", marker="o", markevery=[0])
        right.plot(*goals[task], color=f"C{task}", marker="*", markersize=14)
    right.set(xlim=(-1, 1), ylim=(-1, 1), xticks=[], yticks=[], aspect="equal")
    right.set_title("The final policy, from dot to star")
    figure.savefig(path)


def main(out, rounds=16, seed=0):
    """Trains, and returns the success rate before training and after each round."""
    buffer = jaxbuf.Buffer(
        EPISODES * EPISODE_STEPS,
        streams=EPISODES,
        view=jaxbuf.Windows({"action": range(CHUNK)}),
        storage=jaxbuf.Disk(out / "replay", device_steps=0),
    )
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, rounds * UPDATES_PER_ROUND))

    @jax.jit
    def init():
        play_key, network_key, train_key, task_key = jax.random.split(jax.random.key(seed), 4)
        params = init_network(network_key)
        return (params, optimizer.init(params), record(buffer, play_key), train_key), task_key

    def update(carry, _):
        params, opt_state, replay, key = carry
        key, sample_key = jax.random.split(key)
        replay, batch, goal = sample_with_goals(buffer, replay, sample_key)
        updates, opt_state = optimizer.update(jax.grad(loss)(params, batch, goal), opt_state)
        return (optax.apply_updates(params, updates), opt_state, replay, key), None

    @functools.partial(jax.jit, donate_argnums=0)
    def train(carry):
        return jax.lax.scan(update, carry, length=UPDATES_PER_ROUND)[0]

    @jax.jit
    def test(params, key):
        *_, baseline = evaluate(head_straight, key)
        paths, goals, arrived = evaluate(functools.partial(policy, params), key)
        return arrived.mean(), baseline.mean(), paths, goals

    (carry, task_key), rates = init(), []
    for number in range(rounds + 1):
        if number > 0:
            carry = train(carry)
        params, _, replay, _ = carry
        rate, baseline, paths, goals = jax.device_get(test(params, task_key))
        rates.append(float(rate))
        print(f"{number * UPDATES_PER_ROUND:>6,} updates: {rate:.1%} of the goals reached")
    buffer.close(replay)  # This deletes the files.

    plot(out / "success.png", rates, baseline, paths, goals)
    print(f"Heading straight for the goal reaches {baseline:.1%}.")
    print(f"Plot: {out / 'success.png'}")
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=pathlib.Path, default="runs/goal-chunks")
    parser.add_argument(
        "--rounds", type=int, default=16, help=f"of {UPDATES_PER_ROUND} updates each"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1; got {args.rounds}")
    main(**vars(args))
