# @package _global_
# Pendulum-v1.
env: Pendulum-v1
num_frames: 100_000
advantage_noise: 0  # as it was tuned
rollout_steps: 128
ppo_epoch: 20
log_std_init: 0.3
gamma: 0.97
gae_lambda: 0.7
entropy_coef: 0.02
learning_rate: 1e-3
schedule:
  learning_rate: linear
