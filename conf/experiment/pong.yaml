# @package _global_
# Pong in few frames. As in rl_games, each pixel is normalised. Needs the envpool extra.
env: envpool:Pong-v5
atari_preprocessing: true
atari_protocol: true
frame_stack: 4
encoder: examples.custom_encoder:NormalizedPixels
num_frames: 1_500_000
hidden_size: []
num_envs: 32  # with half as many and half the steps, the entropy collapses near a return of 11
rollout_steps: 128
ppo_epoch: 3
minibatch_size: 512
learning_rate: 5e-4
entropy_coef: 0.02
value_loss_coef: 1.0
advantage_noise: 0
eval_interval: 100_000
stop_at: 19
eval_deterministic: false
schedule:
  learning_rate: linear
