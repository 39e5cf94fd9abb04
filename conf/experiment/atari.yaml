# @package _global_
# CleanRL's ppo_atari.py. Any game goes in env, as ALE/Breakout-v5 or envpool:Breakout-v5. Needs the
# atari extra, and a GPU.
env: ALE/Pong-v5
env_kwargs:
  repeat_action_probability: 0.0  # no sticky actions, as in NoFrameskip-v4
atari_preprocessing: true
atari_protocol: true
frame_stack: 4
num_frames: 10_000_000
hidden_size: []
normalize_reward: false
rollout_steps: 128
ppo_epoch: 4
minibatch_size: 256
learning_rate: 2.5e-4
clip_param: 0.1
clip_value: true
value_loss_coef: 0.25  # CleanRL halves the squared error before it applies its 0.5
entropy_coef: 0.01
eval_interval: 1_000_000
eval_deterministic: false
schedule:
  learning_rate: linear
