"""What the loaders do where several rows in succession are flagged as terminal."""

from typing import Literal, get_args

from jaxbuf._step import advice, checks

TerminalRuns = Literal["first", "last", "split"]


def check(choice: TerminalRuns | None, has_final_rows: bool) -> None:
    """Checks `terminal_runs`. With `has_final_rows`, a flag marks an observation, not a step."""
    checks.one_of("`terminal_runs`", choice, None, *get_args(TerminalRuns))
    if choice is not None and has_final_rows:
        raise ValueError(
            "`terminal_runs` is for flags that mark a last step, but here an episode's last row "
            "is its final observation, and a repeated flag adds no step. Leave it out."
        )


def warn(flag: str, repeats: int, episodes: int, rows: int) -> None:
    """Warns that `repeats` of the episodes are only a repeated flag.

    Data whose episodes all have one step, such as a bandit's, is taken to be meant that way.
    """
    if repeats and episodes < rows:
        advice.warn(
            f"{repeats:,} of the dataset's {episodes:,} episodes are one step long because {flag} "
            "is set on successive rows, as in d3rlpy's CartPole files and D4RL's AntMaze. Pass "
            "terminal_runs='first' to end an episode at the first of those rows and drop the "
            "others, or 'last' to end it at the last. If they are real episodes of one step, pass "
            "'split' to keep them."
        )
