# @package _global_
# Acrobot-v1.
env: Acrobot-v1
num_frames: 500_000
advantage_noise: 0  # as it was tuned
rollout_steps: 256
minibatch_size: 256
gae_lambda: 0.85
entropy_coef: 0.003
learning_rate: 2e-3
schedule:
  learning_rate: linear
