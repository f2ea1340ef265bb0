"""A Rainbow-style agent on Atari, with each frame stored once, compressed, on disk.

You can stop it at any time and start it again. It resumes from its last checkpoint, with new games.
"""

import argparse
import functools
import pathlib
import signal
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import rainbow_agent
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from tqdm import tqdm

import jaxbuf

ENVS = 8
CAPACITY = 1_000_000
DEVICE_STEPS = 4096
BATCH = 32
GAMMA = 0.99
N_FIRST, N_LAST = 10, 3  # n falls from one to the other over the first quarter of training.
WARM_UP = 1600  # Transitions before the first update.
ROUND = 250  # Iterations. Each steps every game and updates once.
SAVE_EVERY = 20  # Rounds.
MAX_FRAMES = 108_000  # The time limit: half an hour.
EXAMPLE = {
    "obs": np.zeros((84, 84), np.uint8),
    "action": np.int32(0),
    "reward": np.float32(0),
    "survived": np.True_,
}


def make_buffer(directory):
    # ALE puts a stack's frames first, and starts a game's stack with black ones.
    stack = {"obs": jaxbuf.Stack(4, fill="zeros", axis=0)}
    return jaxbuf.Buffer(
        CAPACITY,
        streams=ENVS,
        view=jaxbuf.Transitions(N_FIRST, gamma=GAMMA, stack=stack, discount="survived"),
        sampler=jaxbuf.Prioritized(0.5),
        storage=jaxbuf.Disk(directory, device_steps=DEVICE_STEPS, compress=["obs"]),
    )


class Games:
    """`ENVS` games, and `stacks`, the `[ENVS, 4, 84, 84]` frames that the policy is to see."""

    def __init__(self, game, seed):
        self.envs = AtariVectorEnv(
            game,
            ENVS,
            autoreset_mode="NextStep",
            max_num_frames_per_episode=MAX_FRAMES,
            repeat_action_probability=0.25,
            reward_clipping=False,  # Scores are reported whole; `step` clips what it stores.
        )
        self.actions = int(self.envs.single_action_space.n)
        self.stacks, info = self.envs.reset(seed=seed)
        self.lives, self.over, self.score = info["lives"], np.zeros(ENVS, bool), np.zeros(ENVS)

    def step(self, action):
        """Returns the step, the keywords for its `add`, and the scores of the games that ended."""
        stacks, reward, terminated, truncated, info = self.envs.step(action)
        step = {
            "obs": self.stacks[:, -1],
            "action": action,
            "reward": reward.clip(-1, 1).astype(np.float32),
            # A lost life cuts the return, but the game goes on, and so does its frame stack.
            "survived": info["lives"] >= self.lives,
        }
        keywords = {
            "terminated": terminated,
            "truncated": truncated,
            "final": {"obs": stacks[:, -1]},
            "mask": ~self.over,  # The call after a game's end only resets it.
        }
        self.score = np.where(self.over, 0, self.score + reward)
        self.stacks, self.lives, self.over = stacks, info["lives"], terminated | truncated
        return step, keywords, self.score[self.over].tolist()


def annealed_n(progress):
    return jnp.round(N_FIRST * (N_LAST / N_FIRST) ** jnp.minimum(4 * progress, 1)).astype(np.int32)


@jax.jit
def act(agent, key, iteration, stacks):
    return rainbow_agent.act(agent, jax.random.fold_in(key, iteration), stacks)


@functools.partial(jax.jit, static_argnames="buffer", donate_argnames=("agent", "replay"))
def learn(buffer, agent, replay, drawn, key, iteration, progress):
    """One update on the batch that was `drawn`. Also draws the next, for the disk to fetch."""
    draw_key, noise_key = jax.random.split(jax.random.fold_in(key, iteration))
    replay, following = buffer.draw(replay, draw_key, BATCH)
    # n is traced, so one program serves all of training.
    replay, batch = buffer.read(replay, drawn, n=annealed_n(progress))
    agent, losses = rainbow_agent.update(
        agent,
        noise_key,
        obs=batch.data.first["obs"],
        action=batch.data.first["action"],
        reward=batch.data.reward,
        discount=batch.data.discount,
        next_obs=batch.data.next["obs"],
        weights=batch.weights(0.4 + 0.6 * progress),  # 0 for an item overwritten since its draw.
    )
    return agent, buffer.update_priorities(replay, batch.index, losses), following


def train(manager, buffer, log, out):
    """Trains from the latest checkpoint, if there is one, until the last round or Ctrl-C."""
    settings, first = log["settings"], len(log["scores"])
    rounds, key = settings["rounds"], jax.random.fold_in(jax.random.key(settings["seed"]), first)
    agent_key, game_key, act_key, draw_key, learn_key = jax.random.split(key, 5)
    games = Games(settings["game"], int(jax.random.randint(game_key, (), 0, 2**30)))
    agent = jax.jit(rainbow_agent.init, static_argnums=1)(agent_key, games.actions)
    if first:
        print(f"Resuming after round {first} of {rounds}.")
        items = {
            "agent": ocp.args.StandardRestore(agent),
            "replay": jaxbuf.RestoreArgs(buffer, EXAMPLE),
        }
        restored = manager.restore(first, args=ocp.args.Composite(**items))
        # The emulators were not saved, so no stack or return may join the old games to the new.
        agent, replay = restored["agent"], buffer.truncate(restored["replay"])
    else:
        replay = buffer.init(EXAMPLE)

    drawn = None
    stop = threading.Event()  # Ctrl-C lets the round finish, so that it can be saved.
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    with tqdm(total=rounds, initial=first, unit="round", desc=out.name) as bar:
        for number in range(first + 1, rounds + 1):
            scores = []
            for i in range((number - 1) * ROUND, number * ROUND):
                action = np.asarray(act(agent, act_key, i, games.stacks))
                step, keywords, ended = games.step(action)
                replay = buffer.add(replay, step, **keywords)
                scores += ended
                if drawn is not None:
                    agent, replay, drawn = learn(
                        buffer, agent, replay, drawn, learn_key, i, i / (rounds * ROUND)
                    )
                elif buffer.can_sample(replay, WARM_UP):
                    replay, drawn = buffer.draw(replay, draw_key, BATCH)
            log["scores"].append(scores)
            if scores:
                bar.set_postfix(score=f"{np.mean(scores):.1f}", refresh=False)
            bar.update()
            stopping = stop.is_set()
            if stopping or number == rounds or number % SAVE_EVERY == 0:
                # Written in the background, while training goes on.
                items = {
                    "agent": ocp.args.StandardSave(agent),
                    "replay": jaxbuf.SaveArgs(buffer, replay),
                    "log": ocp.args.JsonSave(log | {"scores": list(log["scores"])}),
                }
                manager.save(number, args=ocp.args.Composite(**items))
            if stopping:
                break
    manager.wait_until_finished()
    stats = {name: int(value) for name, value in buffer.stats(replay).items()}
    buffer.close(replay)
    games.envs.close()
    print(
        f"Replay: {stats['device_rows']:,} frames on the device, "
        f"{stats['disk_rows']:,} on disk in {stats['stored_bytes'] / 1e6:.1f} MB."
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="breakout", help="such as pong or ms_pacman")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--rounds", type=int, default=500, help=f"of {ROUND * ENVS} steps (default: %(default)s)"
    )
    parser.add_argument("--out", type=pathlib.Path, help="default: runs/GAME")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1; got {args.rounds}")
    if args.game not in (names := roms.get_all_rom_ids()):
        parser.error(f"there is no game {args.game!r}; choose from {', '.join(names)}")
    args.out = args.out or pathlib.Path("runs", args.game)
    return args


def main():
    args = parse_arguments()
    settings = {"game": args.game, "seed": args.seed, "rounds": args.rounds}
    log = {"settings": settings, "scores": []}  # For each round, those of the games that ended.
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(args.out.absolute() / "checkpoints", options=options) as manager:
        if (latest := manager.latest_step()) is not None:
            items = ocp.args.Composite(log=ocp.args.JsonRestore())
            log = manager.restore(latest, args=items)["log"]
        if log["settings"] != settings:
            sys.exit(
                f"{args.out} holds a run with other settings: {log['settings']}. "
                "Give the same ones, or another --out."
            )
        if len(log["scores"]) < args.rounds:
            train(manager, make_buffer(args.out / "replay"), log, args.out)
        else:
            print(f"This run has already finished. To train again, delete {args.out}.")

    if len(log["scores"]) < args.rounds:
        print(f"Stopped after round {len(log['scores'])}. Start again to go on from there.")
        sys.exit(128 + signal.SIGINT)
    if last := [score for scores in log["scores"] for score in scores][-100:]:
        print(f"Mean score of the last {len(last)} games: {np.mean(last):.1f}")


if __name__ == "__main__":
    main()
