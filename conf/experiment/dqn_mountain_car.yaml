# @package _global_
# MountainCar-v0 with DQN.
algorithm: dqn
env: MountainCar-v0
num_frames: 120_000
learning_rate: 1e-3
schedule:
  learning_rate: linear
