# @package _global_
# MPE's simple_spread with MAPPO: three agents share a policy, and the critic sees the whole state.
env: pettingzoo:mpe/simple_spread-v4
num_frames: 1_000_000
advantage_noise: 0  # as it was tuned
num_envs: 32
rollout_steps: 25
hidden_size: 128
minibatch_size: 400
ppo_epoch: 5
learning_rate: 1e-3
gamma: 0.9
gae_lambda: 0.8
entropy_coef: 0.01
schedule:
  learning_rate: linear
multi_agent:
  central_critic: true
eval_interval: 200_000
eval_episodes: 64
