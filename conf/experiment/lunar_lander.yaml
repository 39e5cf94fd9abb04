# @package _global_
# LunarLander-v3, with the RL Zoo's discount, trace and entropy bonus. Needs the box2d extra.
env: LunarLander-v3
num_frames: 1_000_000
advantage_noise: 0  # as it was tuned
rollout_steps: 256
minibatch_size: 128
ppo_epoch: 4
gamma: 0.999
gae_lambda: 0.98
entropy_coef: 0.01
learning_rate: 1e-3
schedule:
  learning_rate: linear
