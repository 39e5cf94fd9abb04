"""Play a batched simulator on the tape, if all of its state is tensors.

Its `step` is recorded on a copy. The tape keeps the tensors that a step changes in one vector, and
gives them back to the simulator after each rollout.
"""
