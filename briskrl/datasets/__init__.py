"""Recorded episodes: reading them, writing them, and learning from them in place of play."""
