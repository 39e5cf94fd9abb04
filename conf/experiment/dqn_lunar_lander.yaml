# @package _global_
# LunarLander-v3 with DQN. Needs the box2d extra.
algorithm: dqn
env: LunarLander-v3
num_frames: 100_000
learning_rate: 1e-3
schedule:
  learning_rate: linear
