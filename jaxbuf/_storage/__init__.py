"""Storages: writing and gathering rows. `base.Storage` is the protocol.

`device` and `offload` hold the public classes. `table`, `tiered` and `callback` are traced code,
and `columns` runs on the host. The rows that have left the device are in `jaxbuf._chunks`.
"""
