# @package _global_
# The RL Zoo's settings for this task. Needs the box2d extra.
env: LunarLander-v3
num_frames: 1_000_000
num_envs: 16
rollout_steps: 1024
minibatch_size: 64
ppo_epoch: 4
gamma: 0.999
gae_lambda: 0.98
entropy_coef: 0.01
