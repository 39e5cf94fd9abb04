# @package _global_
# Leduc poker, with PPO in self-play and a KL term to a slowly refreshed reference policy.
env: openspiel:leduc_poker
num_frames: 2_000_000
num_envs: 128
rollout_steps: 16
minibatch_size: 512
ppo_epoch: 2
hidden_size: 128
activation: relu
learning_rate: 2e-3
gamma: 1.0
entropy_coef: 0.1
normalize_advantage: false  # the two weights are then in chips
normalize_reward: false
schedule:
  learning_rate: linear
self_play:
  kl_coef: 0.2
  kl_interval: 100_000
eval_deterministic: false  # a good policy bluffs at random
eval_interval: 500_000
eval_episodes: 500
