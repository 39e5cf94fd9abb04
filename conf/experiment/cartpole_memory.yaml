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
activation: relu
rollout_steps: 32
minibatch_size: 256
gamma: 0.98
gae_lambda: 0.8
learning_rate: 1e-3
target_kl: 0.01  # with the falling clip, this keeps a solved policy from drifting off
schedule:
  learning_rate: linear
  clip_param: linear
