# @package _global_
# The defaults of Stable-Baselines3's SAC, for any environment.
algorithm: sac
hidden_size: 256
num_layers: 2
minibatch_size: 256
learning_rate: 3e-4
num_envs: 1
normalize_obs: false
normalize_reward: false
frame_padding: zero
round_actions: false
schedule:
  learning_rate: constant
optimizer_kwargs:
  eps: 1e-8
replay_buffer:
  start: 100
  updates_per_frame: 1
sac:
  atoms: null
  critic_layer_norm: false
  policy_delay: 1
  tau: 0.005
  temperature: 1
