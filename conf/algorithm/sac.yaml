# @package _global_
# Soft actor-critic, for bounded Box actions.
algorithm: sac
rollout_steps: 1
hidden_size: 256
minibatch_size: 256
learning_rate: 1e-3
max_grad_norm: null
num_envs: 1
activation: relu
orthogonal_init: false
normalize_reward: false
actors:
  max_lag: 1e9  # with sampler=async, no step is too old for a replay buffer
