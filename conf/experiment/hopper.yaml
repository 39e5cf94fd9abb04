# @package _global_
# Version 4, as in the published scores; add env=Hopper-v5 for the newest. Needs the mujoco extra.
env: Hopper-v4
num_frames: 1_000_000
advantage_noise: 0  # as it was tuned
rollout_steps: 256
log_std_init: 0
schedule:
  learning_rate: linear
