# @package _global_
# Behavioural cloning of dataset.path. A frame is one step drawn from it.
algorithm: bc
num_frames: 1_000_000
num_workers: 0  # the environments only evaluate
minibatch_size: 256
learning_rate: 1e-3
