# @package _global_
# Pendulum-v1.
env: Pendulum-v1
num_frames: 100_000
rollout_steps: 128
gamma: 0.95
gae_lambda: 0.9
learning_rate: 2e-3
schedule:
  learning_rate: linear
