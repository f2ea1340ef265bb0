"""Storages: writing and gathering rows. `base.Storage` is the protocol.

`device` and `offload` hold the public classes. `table`, `tiered` and `callback` are traced code,
and the package `host` holds what runs on the host, in NumPy alone.
"""
