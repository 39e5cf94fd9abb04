# @package _global_
# HalfCheetah may exceed a speed in 25 steps of 1,000. Run it in a checkout, with the mujoco extra.
env: HalfCheetah-v4
num_frames: 1_000_000
advantage_noise: 0  # as it was tuned
rollout_steps: 256
hidden_size: 128
activation: relu
minibatch_size: 256
log_std_init: -1  # with more noise, a run can settle near a return of 2,000
gamma: 0.98
gae_lambda: 0.9
entropy_coef: 0.003
learning_rate: 5e-4
schedule:
  learning_rate: linear
wrappers: [examples.speed_limit.SpeedLimit]
constraints: {cost: 25}
