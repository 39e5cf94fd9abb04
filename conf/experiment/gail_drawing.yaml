# @package _global_
# Draws digits, from ten pictures of them. Run it in a checkout, which has the examples.
env: examples.drawing:Canvas
num_frames: 300_000
advantage_noise: 0  # as it was tuned
dataset:
  path: examples/digits.npz
reward_model: gail
gail:
  inputs: final
  keys: [canvas, target]
  hidden_size: [128, 128]
  buffer_size: 2000
encoder: mlp
hidden_size: 128
activation: relu
num_envs: 16
minibatch_size: 256
ppo_epoch: 4
learning_rate: 1e-3
entropy_coef: 0.03
gamma: 1
eval_episodes: 100
schedule:
  learning_rate: linear
