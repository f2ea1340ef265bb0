"""Runs a view, a sampler and a storage together on every shard. `core` is the way in."""
