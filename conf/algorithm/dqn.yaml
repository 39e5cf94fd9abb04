# @package _global_
# Double dueling DQN with 3-step returns, for one Discrete action.
algorithm: dqn
rollout_steps: 4
hidden_size: 128
minibatch_size: 64
layer_norm: true
learning_rate: 5e-4
max_grad_norm: 10
replay_buffer:
  size: 100_000
  updates_per_frame: 0.25
  n_step: 3  # with hindsight it is 1
dqn:
  dueling: true
num_envs: 1
activation: relu
orthogonal_init: false
normalize_reward: false
actors:
  max_lag: 1e9  # with sampler=async, no step is too old for a replay buffer
