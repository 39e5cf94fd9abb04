"""The keys that the first release lacked, each with the value that gives its behaviour.

A run or a trainer from before a key existed may have used its name for an option of its own.
"""

LATER_KEYS: dict[str, object] = {
    "text_length": 0,
    "observe_previous_action": False,
    "layer_norm": False,
    "orthogonal_init": True,
    "action_distribution": "gaussian",
    "state_dependent_std": False,
    "exploration": "white",
    "gsde_interval": None,
    "noise_beta": 0.5,
    "freeze_normalizer": False,
    "reset_std": False,
    "load_partial": False,
    "scale_actions": False,
    "obs_clip": 10.0,
    "reward_clip": 10.0,
    "normalize_epsilon": 1e-8,
    "atari_protocol": False,
    "fresh_instances": False,
    "success_rule": "last",
    "eval_num_envs": "auto",
    "replay_buffer_size": 1_000_000,
    "replay_buffer_start": 1000,
    "replay_buffer_updates_per_frame": 1.0,
    "replay_buffer_n_step": 1,
    "replay_buffer_priority": 0.0,
    "replay_buffer_importance": 0.6,
    "replay_buffer_hindsight": 0,
    "dqn_double": True,
    "dqn_dueling": False,
    "dqn_atoms": None,
    "dqn_value_range": None,
    "dqn_target_interval": 100,
    "dqn_tau": 1.0,
    "dqn_epsilon_start": 1.0,
    "dqn_epsilon_end": 0.05,
    "dqn_epsilon_frames": 10_000,
    "r2d1_burn_in": 8,
    "r2d1_sequence_length": 32,
    "r2d1_value_rescaling": True,
    "sac_tau": 0.005,
    "sac_temperature": 1.0,
    "sac_learn_temperature": True,
    "sac_target_entropy": None,
    "sac_critics": 2,
    "sac_critic_layer_norm": False,
    "td3_tau": 0.005,
    "td3_policy_delay": 2,
    "td3_action_noise": 0.1,
    "td3_target_noise": 0.2,
    "td3_target_noise_clip": 0.5,
    "td3_critics": 2,
    "td3_critic_layer_norm": False,
}

# Sections that the first release lacked. A trainer with an option of that name does without it.
LATER_SECTIONS = {"replay_buffer", "dqn", "r2d1", "sac", "td3"}

# What `experiment=atari` has come to set. A run that it started before keeps its own values.
LATER_IN_ATARI = {
    "atari_protocol",
    "env_kwargs",
    "normalize_reward",
    "clip_value",
    "value_loss_coef",
}
