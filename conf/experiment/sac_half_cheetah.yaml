# @package _global_
# Version 4, as in the published score. Needs the mujoco extra.
algorithm: sac
env: HalfCheetah-v4
num_frames: 100_000
hidden_size: 128
minibatch_size: 128
gamma: 0.98
schedule:
  learning_rate: [[70_000, 1], [100_000, 0.1]]
replay_buffer:
  start: 2000
  updates_per_frame: 2
sac:
  critic_layer_norm: true
  temperature: 0.2
  tau: 0.01
