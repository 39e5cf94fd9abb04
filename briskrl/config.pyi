# For editors and type checkers. The code is ../config.py: see checkout.py.
from config import *  # noqa: F403
