# @package _global_
# CartPole-v1 with DQN.
algorithm: dqn
env: CartPole-v1
num_frames: 50_000
learning_rate: 1e-3
schedule:
  learning_rate: linear
