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
}

# What `experiment=atari` has come to set. A run that it started before keeps its own values.
LATER_IN_ATARI = {
    "atari_protocol",
    "env_kwargs",
    "normalize_reward",
    "clip_value",
    "value_loss_coef",
}
