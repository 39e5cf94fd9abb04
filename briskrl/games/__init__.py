"""Several agents: who plays which seat, and how a game's steps become each policy's rollouts."""
