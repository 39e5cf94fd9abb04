# @package _global_
# Soft actor-critic, for bounded Box actions. experiment=sb3_sac is the plain SAC of 2018.
algorithm: sac
rollout_steps: 1
hidden_size: 128
num_layers: 3
minibatch_size: 128
learning_rate: 1e-3
max_grad_norm: null
num_envs: 1
activation: relu
orthogonal_init: false
normalize_reward: true
replay_buffer:
  updates_per_frame: 4
sac:
  atoms: 101
  critic_layer_norm: true
  policy_delay: 2
  tau: 0.01
  temperature: 0.03
actors:
  max_lag: 1e9  # with sampler=async, no step is too old for a replay buffer
