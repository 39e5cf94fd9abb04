# @package _global_
# CartPole-v1 with both velocities hidden, which takes memory.
env: CartPole-v1
wrappers:
  - _target_: gymnasium.wrappers.TransformObservation
    func: {_target_: numpy.multiply, _partial_: true, _args_: [[1, 0, 1, 0]]}
    observation_space: null
num_frames: 100_000
recurrent: lstm
hidden_size: [64]
rollout_steps: 64
minibatch_size: 256
normalize_advantage: false  # once no episode fails, it would blow up the critic's noise
gamma: 0.995
gae_lambda: 0.9
learning_rate: 2e-3
target_kl: 0.01  # with the falling clip, this keeps a solved policy from drifting off
schedule:
  learning_rate: linear
  clip_param: linear
