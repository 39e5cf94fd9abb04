# @package _global_
# Version 4, as in the published scores; add env=HalfCheetah-v5 for the newest. Needs the mujoco extra.
env: HalfCheetah-v4
num_frames: 1_000_000
log_std_init: -1
rollout_steps: 128
gamma: 0.98
schedule:
  learning_rate: linear
