# @package _global_
# Leduc poker, with PPO in self-play and a KL term to a slowly moving reference policy.
env: openspiel:leduc_poker
num_frames: 4_000_000
num_envs: 64
rollout_steps: 16
minibatch_size: 128
ppo_epoch: 1
activation: relu
layer_norm: true
learning_rate: 2e-3
optimizer: adamw
optimizer_kwargs:
  betas: [0.0, 0.999]  # momentum widens the circles around an equilibrium
  weight_decay: 0.05
schedule:
  learning_rate: linear
max_grad_norm: 100
gamma: 1.0
gae_lambda: 0.3
normalize_obs: false
normalize_reward: false
normalize_advantage: false  # the next two weights are then in chips
entropy_coef: 0.22
self_play:
  kl_coef: 0.6
  kl_interval: 600_000
eval_deterministic: false  # a good policy bluffs at random
eval_interval: 1_000_000
eval_episodes: 500
