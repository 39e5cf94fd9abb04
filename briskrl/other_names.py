"""SB3's and CleanRL's options, and our keys of the same meaning. docs/switching.md shows this."""

from collections.abc import Iterable
from typing import NamedTuple

from briskrl.errors import UserError


class Row(NamedTuple):
    ours: str  # keys are in backticks
    sb3: str = ""  # names, with spaces between them
    cleanrl: str = ""


TABLE = (
    Row("`env`", "env_id", "env_id"),
    Row("`num_frames`", "total_timesteps n_timesteps", "total_timesteps"),
    Row("`num_envs`", "n_envs", "num_envs"),
    Row("`rollout_steps`; off-policy, `replay_buffer.n_step`", "n_steps"),
    Row("`rollout_steps`", "train_freq", "num_steps train_frequency"),
    Row("`minibatch_size`", "batch_size"),
    Row("`num_minibatches`", "", "num_minibatches"),
    Row("`ppo_epoch`", "n_epochs", "update_epochs"),
    Row("`schedule.learning_rate=linear`", "", "anneal_lr"),
    Row("`clip_param`", "clip_range", "clip_coef"),
    Row("`clip_value`", "clip_range_vf", "clip_vloss"),
    Row("`entropy_coef`; for SAC, `sac.temperature`", "ent_coef", "ent_coef"),
    Row("`value_loss_coef`, which is half of CleanRL's", "vf_coef", "vf_coef"),
    Row("`normalize_advantage`", "normalize_advantage", "norm_adv"),
    Row("`replay_buffer.size`", "buffer_size", "buffer_size"),
    Row("`replay_buffer.start`", "learning_starts", "learning_starts"),
    Row(
        "`replay_buffer.updates_per_frame`, which is gradient_steps / (train_freq * n_envs)",
        "gradient_steps",
    ),
    Row("`replay_buffer.hindsight` and the other keys of the buffer", "replay_buffer_class"),
    Row("`replay_buffer.hindsight`", "n_sampled_goal"),
    Row("`dqn.tau`, `sac.tau` or `td3.tau`", "tau", "tau"),
    Row(
        "`dqn.target_interval`, in gradient steps and not in frames",
        "target_update_interval",
        "target_network_frequency",
    ),
    Row(
        "`dqn.epsilon_frames`, in frames and not as a share of the run",
        "exploration_fraction",
        "exploration_fraction",
    ),
    Row("`dqn.epsilon_start`", "exploration_initial_eps", "start_e"),
    Row("`dqn.epsilon_end`", "exploration_final_eps", "end_e"),
    Row("`dqn.atoms`", "", "n_atoms"),
    Row("`dqn.value_range`", "", "v_min v_max"),
    Row("`sac.temperature`", "", "alpha"),
    Row("`sac.learn_temperature`", "", "autotune"),
    Row("`sac.target_entropy`", "target_entropy"),
    Row("`sac.critics` or `td3.critics`", "n_critics"),
    Row("`sac.policy_delay` or `td3.policy_delay`", "policy_delay", "policy_frequency"),
    Row("`td3.action_noise`", "action_noise noise_std", "exploration_noise"),
    Row("`td3.target_noise`", "target_policy_noise", "policy_noise"),
    Row("`td3.target_noise_clip`", "target_noise_clip", "noise_clip"),
    Row("`learning_rate`", "", "policy_lr"),
    Row("`critic_learning_rate`", "", "q_lr"),
    Row("`normalize_obs` and `normalize_reward`", "normalize"),
    Row("`normalize_obs`", "norm_obs"),
    Row("`normalize_reward`", "norm_reward"),
    Row("`obs_clip`", "clip_obs"),
    Row("`reward_clip`", "clip_reward"),
    Row("`exploration=gsde`", "use_sde"),
    Row("`gsde_interval`", "sde_sample_freq"),
    Row("`action_distribution=squashed`", "squash_output"),
    Row("`encoder`; for a recurrent policy, `recurrent=lstm`", "policy"),
    Row("`hidden_size`, `activation` and the other keys of the network", "policy_kwargs"),
    Row("`hidden_size` and `critic_hidden_size`", "net_arch"),
    Row("`activation`", "activation_fn"),
    Row("`orthogonal_init`", "ortho_init"),
    Row("`encoder`", "features_extractor_class features_extractor_kwargs"),
    Row("`recurrent_size`", "lstm_hidden_size"),
    Row("`optimizer`", "optimizer_class use_rms_prop"),
    Row("`wrappers`", "env_wrapper wrapper_class"),
    Row("`frame_stack`", "n_stack"),
    Row("`num_workers`, or `vec_env`", "vec_env_cls"),
    Row("`callbacks`", "callback"),
    Row("`eval_interval`, in frames of all environments", "eval_freq"),
    Row("`eval_episodes`", "n_eval_episodes"),
    Row("`eval_deterministic`", "deterministic"),
    Row("`stop_at`", "reward_threshold"),
    Row("`save_interval`, in frames of all environments", "save_freq"),
    Row("`log_interval`", "verbose stats_window_size"),
    Row("`log_dir`, where checkpoints are always saved", "save_path", "save_model"),
    Row("`tensorboard=true`", "tensorboard_log"),
    Row("`name`", "tb_log_name", "exp_name"),
    Row("`use_wandb`", "", "track"),
    Row("`wandb.project`", "", "wandb_project_name"),
    Row("`render`", "", "capture_video"),
    Row("`cuda_deterministic`", "", "torch_deterministic"),
)


def refuse_other_names(keys: Iterable[str]) -> None:
    """Raise if any of these unknown keys, or `--flags`, is one of those libraries' options."""
    lines = []
    for key in keys:
        name = key.lstrip("-").replace("-", "_").removeprefix("no_")
        for row in TABLE:
            libraries = {"SB3's": row.sb3, "CleanRL's": row.cleanrl}
            if owners := [each for each, names in libraries.items() if name in names.split()]:
                whose = " and ".join(owners)
                lines.append(f"{key} is {whose} name. Here it is {row.ours.replace('`', '')}.")
    if lines:
        raise UserError("\n".join(lines))
