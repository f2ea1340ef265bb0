"""`ReplayBuffer`, the stateful face for Python loops."""
