# For editors and type checkers. The code is ../ppo.py: see checkout.py.
from ppo import *  # noqa: F403
