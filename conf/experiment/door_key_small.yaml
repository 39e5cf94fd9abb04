# @package _global_
# MiniGrid's DoorKey on 5x5. Needs the minigrid extra.
env: MiniGrid-DoorKey-5x5-v0
num_frames: 100_000
encoder: mlp
rollout_steps: 128
ppo_epoch: 4
gamma: 0.97
normalize_advantage: false  # before the first reward, it would blow up the critic's noise
entropy_coef: 0.003
reward_clip: 10
learning_rate: 1e-3
schedule:
  learning_rate: linear
