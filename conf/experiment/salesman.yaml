# @package _global_
# Tours of 5 to 20 cities. Run it in a checkout, which has the examples.
env: examples.salesman:Salesman
choose_from: cities
num_frames: 2_000_000
num_envs: 32
minibatch_size: 256
ppo_epoch: 3
learning_rate: 1e-3
gamma: 1
gae_lambda: 0.9
entropy_coef: 0.003
activation: relu
eval_episodes: 200
eval_interval: 250_000
schedule:
  learning_rate: linear
