"""What the tests share: rigs, the model, and the programs that they run in other processes."""

import pathlib

ROOT = pathlib.Path(__file__).parents[2]
