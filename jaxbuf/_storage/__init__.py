"""Storages: writing and gathering rows. `base.Storage` is the protocol.

`device` and `offload` hold the public classes. `table`, `tiered`, `fetching` and `callback` are
traced code, and `columns` runs on the host. Rows that have left the device are in `jaxbuf._chunks`.
"""
