# @package _global_
# IMPALA (Espeholt et al. 2018): actor-critic on the asynchronous sampler, which brings V-trace.
algorithm: impala
sampler: async
rollout_steps: 20
ppo_epoch: 1
num_minibatches: 1
minibatch_size: null
clip_param: null
gae_lambda: 1.0
normalize_advantage: false
entropy_coef: 0.01
optimizer: rmsprop
learning_rate: 1e-3
schedule:
  learning_rate: linear
