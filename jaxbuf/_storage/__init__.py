"""Storages: writing and gathering rows. `base.Storage` is the protocol.

Traced code is in `base`, `table`, `device`, `offload` and `callback`. The package `host` holds
what runs on the host, in NumPy alone.
"""
