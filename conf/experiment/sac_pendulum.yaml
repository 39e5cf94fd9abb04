# @package _global_
# Pendulum-v1 with SAC.
algorithm: sac
env: Pendulum-v1
num_frames: 20_000
hidden_size: 64
learning_rate: 2e-3
schedule:
  learning_rate: linear
replay_buffer:
  updates_per_frame: 1
sac:
  tau: 0.015
