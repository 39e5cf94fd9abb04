# @package _global_
# Kuhn poker, with PPO in self-play and a KL term to a slowly moving reference policy.
env: openspiel:kuhn_poker
num_frames: 800_000
num_envs: 128
rollout_steps: 16
minibatch_size: 512
ppo_epoch: 1
activation: tanh
layer_norm: true
learning_rate: 1e-3
optimizer_kwargs:
  betas: [0.0, 0.999]  # momentum widens the circles around an equilibrium
schedule:
  learning_rate: linear
max_grad_norm: 100
gamma: 1.0
gae_lambda: 0.5
normalize_obs: false
normalize_reward: false
normalize_advantage: false  # the next two weights are then in chips
entropy_coef: 0.03
self_play:
  kl_coef: 0.2
  kl_interval: 150_000
eval_deterministic: false  # a good policy bluffs at random
eval_interval: 200_000
eval_episodes: 500
