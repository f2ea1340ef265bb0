"""Checkpoints, in the format of `docs/format.md`. Only `orbax` imports Orbax."""
