# @package _global_
# OpenSpiel's tic-tac-toe with AlphaZero.
algorithm: alphazero
env: openspiel:tic_tac_toe
num_frames: 50_000
learning_rate: 2e-3
schedule:
  learning_rate: linear
search:
  temperature: 2.0  # so that it also meets the positions that bad moves lead to
  bootstrap: 0.5
eval_episodes: 100
