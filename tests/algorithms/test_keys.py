"""Each key of each algorithm reaches the part that uses it: another value gives other weights."""

import hashlib

import numpy as np
import pytest

from briskrl import train
from briskrl.app.schema import ALGORITHMS, OPTIONS, Schema
from briskrl.settings.layers import nest_by_name
from tests.helpers import checkpoint_of

BASE = {"hidden_size": 8, "num_workers": 0, "num_threads": 1, "eval_interval": None, "seed": 1}
BASE |= {"use_wandb": False, "html_report": False, "backend": "torch", "minibatch_size": 8}
BASE |= {"num_envs": 2, "num_frames": 96, "rollout_steps": 8, "max_episode_steps": 12}
BOX = {"env": "Pendulum-v1"}
REPLAY = {"replay_buffer_start": 40, "replay_buffer_updates_per_frame": 0.25}
Q = REPLAY | {"dqn_target_interval": 2, "dqn_epsilon_frames": 80, "learning_rate": 0.03}
SETTINGS = {
    "ppo": BOX | {"ppo_epoch": 2, "learning_rate": 0.02},
    "dqn": Q,
    "r2d1": Q | {"r2d1_burn_in": 1, "r2d1_sequence_length": 2, "recurrent_size": 8},
    "sac": BOX | REPLAY,
    "td3": BOX | REPLAY,
    "alphazero": REPLAY | {"env": "openspiel:tic_tac_toe", "search_simulations": 6},
    "bc": BOX | {"dataset_path": "steps.npz", "dataset_check": False},
}
# Another value for each key, and any settings without which it has no effect.
OTHER = {
    "gamma": 0.5,
    "ppo_epoch": 1,
    "num_minibatches": (4, {"minibatch_size": None}),
    "minibatch_size": 4,
    "learning_rate": 0.1,
    "max_grad_norm": 1e-4,
    "clip_param": 1e-3,
    "clip_value": 1e-3,
    "entropy_coef": 0.5,
    "value_loss_coef": 0.1,
    "normalize_advantage": False,
    "advantage_noise": 5,
    "gae_lambda": 0.1,
    "target_kl": 1e-9,
    "critic_warmup_frames": 50,
    "critic_learning_rate": 0.1,
    "critic_hidden_size": 4,
    "shared_layers": 2,
    "recurrent": "lstm",
    "recurrent_size": (4, {"recurrent": "gru"}),
    "action_distribution": "beta",
    "scale_actions": True,
    "state_dependent_std": True,
    "log_std_init": -1,
    "exploration": "colored",
    "gsde_interval": (2, {"exploration": "gsde"}),
    "noise_beta": (2, {"exploration": "colored"}),
    "observe_previous_action": True,
    "reward_clip": (1e-3, {"normalize_reward": True}),
    "stagger_steps": 7,
    "schedule_entropy_coef": ([[0, 0.1]], {"entropy_coef": 0.5}),
    "schedule_clip_param": ("linear", {"clip_param": 0.01}),
    "schedule_actor_ramp": True,
    "schedule_kl_target": (1e-9, {"schedule_learning_rate": "adaptive"}),
    "replay_buffer_size": 60,
    "replay_buffer_start": 60,
    "replay_buffer_updates_per_frame": 0.5,
    "replay_buffer_n_step": (1, {"gamma": 0.5, "replay_buffer_n_step": 3}),
    "replay_buffer_priority": 2,
    "replay_buffer_importance": (0, {"replay_buffer_priority": 1}),
    "dqn_double": (False, {"dqn_target_interval": 100, "learning_rate": 0.3}),
    "dqn_dueling": False,
    "dqn_atoms": (7, {"dqn_atoms": 5, "dqn_value_range": [0, 9]}),
    "dqn_value_range": ([0, 5], {"dqn_atoms": 5, "dqn_value_range": [0, 9]}),
    "dqn_target_interval": 5,
    "dqn_tau": 0.1,
    "dqn_epsilon_start": 0,
    "dqn_epsilon_end": 1,
    "dqn_epsilon_frames": 1000,
    "r2d1_burn_in": 2,
    "r2d1_sequence_length": 3,
    "r2d1_value_rescaling": False,
    **dict.fromkeys(("sac_tau", "td3_tau", "sac_temperature", "td3_action_noise"), 0.5),
    **dict.fromkeys(("sac_critics", "td3_critics", "sac_policy_delay", "td3_policy_delay"), 3),
    "sac_critic_layer_norm": False,
    "td3_critic_layer_norm": True,
    "sac_atoms": 11,
    "sac_learn_temperature": False,
    "sac_target_entropy": 5,
    "td3_target_noise": 0.5,
    "td3_target_noise_clip": 0.01,
    "search_simulations": 3,
    "search_exploration": 0.1,
    "search_noise_share": 0.9,
    "search_noise_alpha": 0.1,
    "search_temperature": 0.1,
    "search_temperature_moves": 1,
    "search_bootstrap": 0.5,
    "bc_held_out": 0.5,
}
# These need a game, a goal, a dataset, a loaded run or a long one, and have tests of their own.
ELSEWHERE = ("curriculum_", "failure_buffer_", "sampler", "actors_", "vtrace_", "reward_model")
ELSEWHERE += ("env_reward_weight", "gail_", "rnd_", "multi_agent_", "self_play_", "dataset_replay")
ELSEWHERE += ("use_action_masks", "critic_only_keys", "reset_std", "search_resign")
ELSEWHERE += ("replay_buffer_hindsight", "replay_buffer_check_goals", "constraints")
# Cloning stores these for the run that goes on from it, which is the first to explore or be paid.
NOT_IN_CLONING = {"noise_beta", "gsde_interval", "reward_clip", "exploration", "stagger_steps"}


def keys_of(name):
    """Return those that some algorithm does not take, and three that each learner reads itself."""
    schemas = [Schema(object, each) for each in ALGORITHMS.values()]
    own = Schema(object, ALGORITHMS[name])
    keys = [key for key in OPTIONS if own.applies(key) and not all(x.applies(key) for x in schemas)]
    return [*keys, "minibatch_size", "learning_rate", "max_grad_norm"]


def weights(name, **flat):
    settings = nest_by_name(BASE | SETTINGS[name] | flat, OPTIONS)
    agent = checkpoint_of(train(algorithm=name, **settings)["log_dir"])["agent"]
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in agent.values())).digest()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_key_is_tried(name):
    tried = {*OTHER, "normalize_reward"}
    assert not [key for key in keys_of(name) if key not in tried and not key.startswith(ELSEWHERE)]
    assert any(keys_of(name) == keys_of(each) for each in SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_another_value_gives_other_weights(name):
    generator, ends = np.random.default_rng(0), np.arange(1, 101) % 10 == 0
    steps = {"observations": generator.normal(size=(100, 3)), "terminals": ends}
    np.savez("steps.npz", **steps, actions=generator.uniform(-1, 1, (100, 1)))
    usual, without_effect = weights(name), []
    assert weights(name) == usual
    others = OTHER | {"normalize_reward": name not in ("ppo", "bc", "sac")}
    for key in (others.keys() & keys_of(name)) - (NOT_IN_CLONING if name == "bc" else set()):
        value, needed = others[key] if isinstance(others[key], tuple) else (others[key], {})
        if name == "alphazero" and key == "stagger_steps":
            continue  # a game refuses it
        if name == "alphazero" and key == "critic_hidden_size":
            needed = {"shared_layers": 0}
        if weights(name, **needed | {key: value}) == (weights(name, **needed) if needed else usual):
            without_effect.append(key)
    assert not without_effect
