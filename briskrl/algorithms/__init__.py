"""The algorithms beside PPO, one file each. `off_policy.py` has what they share."""
