# @package _global_
# Near the settings of Mnih et al. (2015), with Adam. Any game goes in env.
# Needs the atari extra, 8 GB of memory and of disk, and a GPU.
algorithm: dqn
env: ALE/Pong-v5
env_kwargs:
  repeat_action_probability: 0.0  # no sticky actions, as in NoFrameskip-v4
atari_preprocessing: true
atari_protocol: true
frame_stack: 4
num_frames: 10_000_000
hidden_size: []
minibatch_size: 32
learning_rate: 1e-4
eval_interval: 250_000
eval_deterministic: false
replay_buffer:
  size: 1_000_000
  start: 50_000
dqn:
  target_interval: 2000
  epsilon_frames: 1_000_000
  epsilon_end: 0.01
