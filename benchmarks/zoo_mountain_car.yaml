# The RL Zoo's settings for MountainCarContinuous-v0, with gSDE.
env: MountainCarContinuous-v0
num_frames: 20_000
advantage_noise: 0  # as it was tuned
num_envs: 1
rollout_steps: 8
minibatch_size: 8
gamma: 0.9999
gae_lambda: 0.9
learning_rate: 7.77e-5
entropy_coef: 0.00429
clip_param: 0.1
max_grad_norm: 5
value_loss_coef: 0.19
exploration: gsde
log_std_init: -3.29
orthogonal_init: false
obs_clip: 10
reward_clip: 10
normalize_epsilon: 1e-8
schedule:
  learning_rate: constant
