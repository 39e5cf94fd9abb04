# @package _global_
# experiment=half_cheetah with no reward but GAIL's. Give it a dataset.path. Needs the mujoco extra.
env: HalfCheetah-v4
reward_model: gail
num_frames: 1_500_000
advantage_noise: 0  # as it was tuned
rollout_steps: 256
hidden_size: 128
activation: relu
minibatch_size: 256
log_std_init: -1
gamma: 0.98
gae_lambda: 0.9
learning_rate: 5e-4
eval_interval: 250_000
schedule:
  learning_rate: linear
