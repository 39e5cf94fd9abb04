# @package _global_
# Connect Four with AlphaZero.
algorithm: alphazero
env: openspiel:connect_four
env_kwargs:
  egocentric_obs_tensor: true  # "mine" and "theirs", so that both seats learn the same patterns
num_frames: 2_000_000
num_envs: 128
hidden_size: [256, 256, 256, 64]
shared_layers: 3
layer_norm: true
minibatch_size: 256
optimizer: adamw
optimizer_kwargs:
  weight_decay: 0.1
schedule:
  learning_rate: cosine
replay_buffer:
  size: 300_000
  start: 10_000
  updates_per_frame: 0.03
search:
  simulations: 64
  temperature_moves: 12
  bootstrap: 0.5
eval_interval: 100_000
eval_episodes: 100
log_interval: 20_000
