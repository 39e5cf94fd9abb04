# @package _global_
# 15 bits, with hindsight. The environment is in examples/, so run it from the repository.
algorithm: dqn
env: examples.bit_flipping:BitFlipping
num_frames: 40_000
hidden_size: [256]
minibatch_size: 128
gamma: 0.95
learning_rate: 1e-3
best_metric: eval/success
schedule:
  learning_rate: linear
replay_buffer:
  hindsight: 4
