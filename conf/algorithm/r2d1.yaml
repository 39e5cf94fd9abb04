# @package _global_
# Recurrent DQN, on prioritised sequences.
algorithm: r2d1
rollout_steps: 16
recurrent: gru
hidden_size: [64]
minibatch_size: 32
learning_rate: 1e-3
max_grad_norm: 10
replay_buffer:
  size: 100_000
  updates_per_frame: 0.0625
  n_step: 5
  priority: 0.9
dqn:
  dueling: true
num_envs: 1
activation: relu
orthogonal_init: false
normalize_reward: false
actors:
  max_lag: 1e9  # with sampler=async, no step is too old for a replay buffer
