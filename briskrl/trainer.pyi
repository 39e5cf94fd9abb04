# For editors and type checkers. The code is ../trainer.py: see checkout.py.
from trainer import *  # noqa: F403
