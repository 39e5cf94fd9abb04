# @package _global_
# Version 4, as in the published scores; add env=Walker2d-v5 for the newest. Needs the mujoco extra.
env: Walker2d-v4
num_frames: 1_000_000
log_std_init: -1
schedule:
  learning_rate: linear
