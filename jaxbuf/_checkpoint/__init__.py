"""Checkpoints, in the format of `docs/format.md`. Of these files only `orbax` imports Orbax."""
