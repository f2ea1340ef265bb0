"""Storages: writing and gathering rows inside a program. `base.Storage` is the protocol.

The rows that have left the device are in `jaxbuf._chunks`.
"""
