# @package _global_
# Version 4, as in the published scores; add env=Walker2d-v5 for the newest. Needs the mujoco extra.
env: Walker2d-v4
num_frames: 1_000_000
advantage_noise: 0  # as it was tuned
rollout_steps: 256
critic_hidden_size: 128
minibatch_size: 128
log_std_init: -0.5
schedule:
  learning_rate: linear
