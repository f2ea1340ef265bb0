"""The part of `Host` and `Disk` that runs on the host: it takes blocks and gathers rows.

Its functions run inside host callbacks, where calling JAX can deadlock, so they use NumPy alone.

A *block* is a run of rows of one stream, which the device hands over in one piece. A *chunk* is a
fixed number of blocks, of any streams, which the host allocates, writes and deletes together. A
step's leaves are split into *groups*, each stored in its own way. A chunk has one *part* for each
group, and a part's bytes are its *body*. A *store* holds all the chunks of one state.
"""
