# @package _global_
# MinAtar's SpaceInvaders, with its board as a flat vector. Needs the minatar extra.
env: MinAtar/SpaceInvaders-v1
num_frames: 4_000_000
normalize_obs: false
num_envs: 32
rollout_steps: 64
hidden_size: 128
activation: relu
ppo_epoch: 3
minibatch_size: 256
learning_rate: 2e-3
entropy_coef: 0.01
eval_interval: 500_000
eval_steps: 5000
schedule:
  learning_rate: linear
