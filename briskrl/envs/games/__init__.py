"""Games of several agents, each adapted to one environment that a pool can step."""
