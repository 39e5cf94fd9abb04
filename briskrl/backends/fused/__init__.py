"""Numba kernels that work in place on the agent's and the optimiser's own memory."""
