"""Reward models: rewards that are learnt, or computed from what the agent has seen."""
