"""How rows are laid out in files. Chunks on disk and checkpoints use the same files.

This package uses NumPy alone, because it also runs inside host callbacks.
"""
