# @package _global_
# Fetch the one of two objects that the mission names. The wrong one ends the episode. Needs the
# minigrid extra.
env: MiniGrid-Fetch-5x5-N2-v0
num_frames: 200_000
advantage_noise: 0  # as it was tuned
success_return: 0.01
encoder: mlp
hidden_size: 128
activation: relu
layer_norm: true
num_envs: 16
minibatch_size: 256
ppo_epoch: 4
gamma: 0.95
gae_lambda: 0.8
entropy_coef: 0.01
learning_rate: 2e-3
eval_deterministic: false  # with no memory, a greedy policy can turn on the spot for ever
schedule:
  learning_rate: linear
