# For editors and type checkers. The code is ../agents.py: see checkout.py.
from agents import *  # noqa: F403
