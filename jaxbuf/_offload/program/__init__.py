"""The part of `Host` and `Disk` that is traced: the short ring, and the calls to the host."""
