# @package _global_
# POPGym's CartPole without velocities, whose best return is 1. Needs the popgym extra.
algorithm: r2d1
env: popgym-PositionOnlyCartPoleEasy-v0
num_frames: 50_000
schedule:
  learning_rate: linear
normalize_reward: true  # a step pays 1/200
dqn:
  epsilon_end: 0.15
