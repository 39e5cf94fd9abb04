# @package _global_
# MiniGrid's DoorKey on 5x5. Needs the minigrid extra.
env: MiniGrid-DoorKey-5x5-v0
num_frames: 100_000
encoder: mlp
rollout_steps: 128
ppo_epoch: 4
gamma: 0.97
entropy_coef: 0.03  # or before the first reward, the policy may settle on the critic's noise
learning_rate: 1e-3
schedule:
  learning_rate: linear
