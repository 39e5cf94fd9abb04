# @package _global_
# CartPole-v1, balanced for all 500 steps.
env: CartPole-v1
num_frames: 100_000
advantage_noise: 0  # as it was tuned
rollout_steps: 64
minibatch_size: 128
learning_rate: 1e-3
schedule:
  learning_rate: linear
