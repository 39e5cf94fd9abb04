"""A run's state, folder and checkpoints."""
