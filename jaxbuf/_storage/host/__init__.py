"""The host's side of `Host` and `Disk`. It runs in callbacks, where calling JAX can deadlock."""
