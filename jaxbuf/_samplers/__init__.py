"""Samplers: which starts are drawn. `base.Sampler` is the protocol."""
