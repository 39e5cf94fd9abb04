# @package _global_
# MinAtar's Breakout, with its board as a flat vector. Needs the minatar extra.
algorithm: dqn
env: MinAtar/Breakout-v1
num_frames: 1_000_000
normalize_obs: false
layer_norm: false
minibatch_size: 32
eval_interval: 100_000
eval_steps: 5000
schedule:
  learning_rate: linear
replay_buffer:
  start: 5000
dqn:
  epsilon_frames: 100_000
  target_interval: 250
