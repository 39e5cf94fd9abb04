# @package _global_
# The defaults, with pink noise: a car that pushes one way for a while finds the goal.
env: MountainCarContinuous-v0
num_frames: 20_000
exploration: colored
noise_beta: 1
