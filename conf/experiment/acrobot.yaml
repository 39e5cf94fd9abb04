# @package _global_
# Acrobot-v1.
env: Acrobot-v1
num_frames: 500_000
minibatch_size: 256
gae_lambda: 0.9
learning_rate: 1e-3
schedule:
  learning_rate: linear
