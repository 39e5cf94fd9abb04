# @package _global_
# Acrobot-v1 with categorical DQN (C51).
algorithm: dqn
env: Acrobot-v1
num_frames: 100_000
normalize_obs: false
minibatch_size: 128
learning_rate: 2e-3
schedule:
  learning_rate: linear
dqn:
  atoms: 51
  value_range: [-100, 0]
  target_interval: 200
  epsilon_end: 0.02
