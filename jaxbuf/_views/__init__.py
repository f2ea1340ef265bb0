"""A view says which rows start an item, and which rows it reads. `base.View` is the protocol."""
