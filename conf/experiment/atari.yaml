# @package _global_
# The PPO paper's Atari settings (Schulman et al. 2017, table 5), with 4 epochs. Any game goes in
# env. A lost life ends no episode, and v5 has sticky actions. Needs the atari extra, and a GPU.
env: ALE/Pong-v5
atari_preprocessing: true
frame_stack: 4
num_frames: 10_000_000
hidden_size: []
rollout_steps: 128
ppo_epoch: 4
minibatch_size: 256
learning_rate: 2.5e-4
clip_param: 0.1
entropy_coef: 0.01
eval_interval: 1_000_000
eval_deterministic: false
schedule:
  learning_rate: linear
