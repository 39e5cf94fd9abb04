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
}
