# @package _global_
# CartPole-v1 with categorical DQN (C51).
algorithm: dqn
env: CartPole-v1
num_frames: 50_000
learning_rate: 1e-3
schedule:
  learning_rate: linear
normalize_obs: false
replay_buffer:
  n_step: 5
dqn:
  atoms: 51
  value_range: [0, 100]
  epsilon_end: 0.1  # so that the buffer keeps some falls
