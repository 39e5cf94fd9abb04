# @package _global_
# MiniGrid's DoorKey on 16x16, reached through the smaller sizes. With curriculum=none it trains on
# 16x16 directly. Needs the minigrid extra.
env: MiniGrid-DoorKey-16x16-v0
curriculum:
  kind: staged
  tasks:
    - env: MiniGrid-DoorKey-5x5-v0
    - env: MiniGrid-DoorKey-6x6-v0
    - env: MiniGrid-DoorKey-8x8-v0
    - env: MiniGrid-DoorKey-16x16-v0
  threshold: 0.95
success_return: 0.01  # only reaching the goal pays
num_frames: 200_000
advantage_noise: 0  # as it was tuned
encoder: mlp
rollout_steps: 128
ppo_epoch: 4
minibatch_size: 128
reward_clip: 10
learning_rate: 1e-3
entropy_coef: 0.01
eval_interval: 1_000_000  # a pass that fails takes 2,560 steps an episode
eval_episodes: 50
eval_deterministic: false  # with no memory and a partial view, a greedy policy walks in circles
schedule:
  learning_rate: constant
