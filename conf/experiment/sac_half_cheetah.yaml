# @package _global_
# SAC's defaults, on version 4 as in the published score. Needs the mujoco extra.
algorithm: sac
env: HalfCheetah-v4
num_frames: 100_000
