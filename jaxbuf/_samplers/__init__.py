"""A sampler decides which starts are drawn. `base.Sampler` is the protocol."""
