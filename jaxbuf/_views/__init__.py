"""Views: which rows start an item, and which rows the item reads. `base.View` is the protocol."""
