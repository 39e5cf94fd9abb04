# @package _global_
# POPGym's hardest CartPole without velocities, whose best return is 1. Needs the popgym extra.
env: popgym-PositionOnlyCartPoleHard-v0
num_frames: 200_000
recurrent: lstm
hidden_size: [64]
rollout_steps: 64
minibatch_size: 256
normalize_advantage: false  # once no episode fails, it would blow up the critic's noise
gamma: 0.995
gae_lambda: 0.9
learning_rate: 2e-3
target_kl: 0.01
eval_interval: 20_000
eval_episodes: 32
eval_deterministic: false
stop_at: 0.999  # if training goes on after that, the policy drifts away and back
schedule:
  learning_rate: linear
  clip_param: linear
