# @package _global_
# A simulator's usual shape, as in rsl_rl: many environments, short rollouts and few large steps.
env: examples.batched_env:Pucks
num_envs: 4096
rollout_steps: 24
num_frames: 2_000_000
ppo_epoch: 5
num_minibatches: 4
learning_rate: 3e-3
activation: elu
log_std_init: 0
eval_episodes: 256
schedule:
  learning_rate: constant
