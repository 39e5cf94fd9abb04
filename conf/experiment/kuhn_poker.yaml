# @package _global_
# Kuhn poker, with PPO in self-play and a KL term to a slowly refreshed reference policy.
env: openspiel:kuhn_poker
num_frames: 600_000
num_envs: 128
rollout_steps: 16
minibatch_size: 512
ppo_epoch: 2
learning_rate: 2e-3
gamma: 1.0
entropy_coef: 0.02
normalize_advantage: false  # the two weights are then in chips
normalize_reward: false
schedule:
  learning_rate: linear
self_play:
  kl_coef: 0.2
  kl_interval: 50_000
eval_deterministic: false  # a good policy bluffs at random
eval_interval: 200_000
eval_episodes: 500
