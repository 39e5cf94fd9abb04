"""Record a step that is written in PyTorch, and play it through a fixed set of kernels.

docs/tape.md follows a step through these modules.
"""
