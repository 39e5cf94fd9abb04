# @package _global_
# Give it a dataset.path. Its network is that of experiment=half_cheetah. Needs the mujoco extra.
algorithm: bc
env: HalfCheetah-v4
num_frames: 5_000_000
hidden_size: 128
activation: relu
log_std_init: -1
eval_interval: 1_000_000
log_interval: 200_000
schedule:
  learning_rate: linear
