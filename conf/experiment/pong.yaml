# @package _global_
# Pong in few frames. As in rl_games, each pixel is normalised. Needs the envpool extra.
env: envpool:Pong-v5
atari_preprocessing: true
atari_protocol: true
frame_stack: 4
encoder: examples.custom_encoder:NormalizedPixels
num_frames: 1_000_000
hidden_size: []
num_envs: 16
rollout_steps: 64
ppo_epoch: 3
minibatch_size: 256
learning_rate: 5e-4
entropy_coef: 0.01
advantage_noise: 0
eval_interval: 250_000
eval_deterministic: false
schedule:
  learning_rate: linear
