# @package _global_
# MiniGrid's KeyCorridor: find the key, unlock a door and fetch the ball, with no reward until then.
# Needs the envpool extra, whose version of the task steps much faster.
env: envpool:MiniGrid-KeyCorridorS3R3-v0
reward_model: rnd
success_return: 0.01  # only a success pays
num_frames: 1_200_000
advantage_noise: 0  # as it was tuned
encoder: mlp
hidden_size: 128
activation: relu
num_envs: 16
ppo_epoch: 4
minibatch_size: 256
learning_rate: 1e-3
entropy_coef: 0.01
reward_clip: 10
eval_interval: 600_000
eval_episodes: 100
eval_deterministic: false  # with no memory and a partial view, a greedy policy walks in circles
schedule:
  learning_rate: constant
