"""The protocol of a storage, and the storage that keeps its rows on the device.

`Host` and `Disk` are in `jaxbuf._offload`. The rest of the package reaches them only through the
protocols in `door.py`.
"""
