# For editors and type checkers. The code is ../rollouts.py: see checkout.py.
from rollouts import *  # noqa: F403
