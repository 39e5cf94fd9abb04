# @package _global_
# MinAtar's Breakout, with its board as a flat vector. Needs the minatar extra.
env: MinAtar/Breakout-v1
num_frames: 10_000_000
normalize_obs: false
num_envs: 32
rollout_steps: 64
hidden_size: 128
activation: relu
ppo_epoch: 3
minibatch_size: 256
learning_rate: 2e-3
gae_lambda: 0.7
entropy_coef: 0.03
eval_interval: 1_000_000
eval_steps: 5000
schedule:
  learning_rate: linear
