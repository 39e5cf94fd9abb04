# @package _global_
# CartPole-v1 with DQN.
algorithm: dqn
env: CartPole-v1
num_frames: 50_000
learning_rate: 1e-3
schedule:
  learning_rate: linear
replay_buffer:
  n_step: 8
dqn:
  epsilon_end: 0.2  # so that the buffer keeps some falls
