"""Storages: writing and gathering rows. `base.Storage` is the protocol.

`device` and `offload` hold the public classes. `table`, `tiered` and `callback` are traced code,
and `columns` and the package `host` run on the host, in NumPy alone.
"""
