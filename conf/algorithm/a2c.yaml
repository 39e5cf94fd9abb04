# @package _global_
# Advantage actor-critic, with SB3's settings: one unclipped step on each short rollout.
algorithm: a2c
rollout_steps: 5
ppo_epoch: 1
num_minibatches: 1
minibatch_size: null
clip_param: null
gae_lambda: 1.0  # n-step returns
normalize_advantage: false
optimizer: rmsprop
learning_rate: 7e-4
