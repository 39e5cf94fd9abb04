# @package _global_
# PettingZoo's tic-tac-toe, with PPO in self-play and against its past snapshots.
env: pettingzoo:classic/tictactoe-v3
num_frames: 300_000
advantage_noise: 0  # as it was tuned
num_envs: 32
rollout_steps: 32
hidden_size: 128
activation: relu
minibatch_size: 128
ppo_epoch: 4
learning_rate: 2e-3
entropy_coef: 0.1
schedule:
  learning_rate: linear
self_play:
  pool_size: 10
  interval: 30_000
eval_episodes: 100
