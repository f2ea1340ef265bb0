"""Runs a view, a sampler and a storage together on every shard. Start reading at `core.py`."""
