# @package _global_
# DDPG is TD3 with one critic, no delay and no noise on the target's action.
defaults:
  - td3
  - _self_

algorithm: ddpg
td3:
  critics: 1
  policy_delay: 1
  target_noise: 0
