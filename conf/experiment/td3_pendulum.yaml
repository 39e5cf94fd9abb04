# @package _global_
# Pendulum-v1 with TD3.
algorithm: td3
env: Pendulum-v1
num_frames: 20_000
hidden_size: 64
minibatch_size: 128
gamma: 0.98
learning_rate: 2e-3
schedule:
  learning_rate: linear
