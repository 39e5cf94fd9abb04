# @package _global_
# MountainCar-v0.
env: MountainCar-v0
num_frames: 500_000
advantage_noise: 0  # as it was tuned
rollout_steps: 256
minibatch_size: 128
entropy_coef: 0.01
learning_rate: 1e-3
schedule:
  learning_rate: linear
