# @package _global_
# Self-play with a tree search, for two players who see the whole game.
algorithm: alphazero
num_envs: 64
rollout_steps: 4
hidden_size: 128
shared_layers: 1
activation: relu
normalize_obs: false
minibatch_size: 128
learning_rate: 1e-3
max_grad_norm: 10
value_loss_coef: 1.0
replay_buffer:
  size: 50_000
  updates_per_frame: 0.0625
num_frames: 50_000
