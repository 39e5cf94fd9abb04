"""Each `sb3_` experiment builds what that library's constructor builds."""

import pytest
import sb3_contrib
import stable_baselines3 as sb3
from torch import nn

from briskrl import Callback, train

KINDS = {"ppo": sb3.PPO, "a2c": sb3.A2C, "recurrent_ppo": sb3_contrib.RecurrentPPO}
KINDS |= {"dqn": sb3.DQN, "sac": sb3.SAC, "td3": sb3.TD3, "ddpg": sb3.DDPG}
FRAMES = 70_000


class Seen(Exception):
    pass


class Built(Callback):
    def on_start(self, run):
        self.agent, self.optimizer, self.config = run.agent, run.optimizer, run._job.config
        raise Seen


def layers(*networks):
    """Return the hidden layers' widths, and the kinds of all that lies between them."""
    found = [x for each in networks for x in each.modules() if not any(x.children())]
    widths = [each.out_features for each in found if isinstance(each, nn.Linear)]
    kinds = {type(each) for each in found if isinstance(each, nn.Tanh | nn.ReLU | nn.LayerNorm)}
    return [each for each in widths if each > 3], kinds


def on_policy(model):
    return {
        "rollout_steps": model.n_steps,
        "gae_lambda": model.gae_lambda,
        "entropy_coef": model.ent_coef,
        "value_loss_coef": model.vf_coef,
        "max_grad_norm": model.max_grad_norm,
        "normalize_advantage": model.normalize_advantage,
        "log_std_init": model.policy.log_std_init,
        "orthogonal_init": model.policy.ortho_init,
        "scale_actions": False,
        "ppo_epoch": getattr(model, "n_epochs", 1),
        "clip_param": model.clip_range(1) if hasattr(model, "clip_range") else None,
    }


def off_policy(model, name):
    steps = model.train_freq.frequency
    found = {
        "rollout_steps": steps,
        "replay_buffer_updates_per_frame": model.gradient_steps / steps,
        "replay_buffer_size": model.buffer_size,
        "replay_buffer_start": model.learning_starts,
        "replay_buffer_n_step": model.n_steps,
        "replay_buffer_priority": 0,
        "max_grad_norm": getattr(model, "max_grad_norm", None),
        "orthogonal_init": False,
    }
    if name == "dqn":
        return found | {
            "dqn_tau": model.tau,
            "dqn_target_interval": model.target_update_interval / steps,
            "dqn_epsilon_frames": pytest.approx(model.exploration_fraction * FRAMES),
            "dqn_epsilon_start": model.exploration_initial_eps,
            "dqn_epsilon_end": model.exploration_final_eps,
            **dict.fromkeys(("dqn_double", "dqn_dueling"), False),
        }
    if name == "sac":
        temperature = model.log_ent_coef.exp().item()
        own = {"sac_tau": model.tau, "sac_temperature": temperature}
        return found | own | {"sac_policy_delay": 1, "sac_atoms": None}
    return found | {
        "td3_tau": model.tau,
        "td3_policy_delay": model.policy_delay,
        "td3_action_noise": model.action_noise or 0,
        "td3_target_noise": model.target_policy_noise if model.target_noise_clip else 0,
    }


@pytest.mark.parametrize("name", KINDS)
def test_a_preset_has_the_constructors_defaults(name, tmp_path):
    env = "CartPole-v1" if name == "dqn" else "Pendulum-v1"
    model = KINDS[name]("MlpLstmPolicy" if name == "recurrent_ppo" else "MlpPolicy", env)
    quiet = {"use_wandb": False, "eval_interval": None, "backend": "torch", "log_dir": tmp_path}
    with pytest.raises(Seen):
        train(
            experiment=f"sb3_{name}",
            env=env,
            num_frames=FRAMES,
            callbacks=[ours := Built()],
            **quiet,
        )

    policy, is_on_policy = model.policy, hasattr(model, "gae_lambda")
    expected = on_policy(model) if is_on_policy else off_policy(model, name)
    expected |= {"num_envs": 1, "gamma": model.gamma, "learning_rate": model.learning_rate}
    expected |= {"normalize_obs": False, "normalize_reward": False}
    assert {key: ours.config[key] for key in expected} == expected
    assert name == "a2c" or (ours.config["minibatch_size"] or 64) == model.batch_size
    would_decay = is_on_policy or name == "sac"
    assert ours.config["schedule_learning_rate"] == ("constant" if would_decay else "auto")

    if is_on_policy:
        theirs, built = [policy.mlp_extractor], [ours.agent.actor, ours.agent.critic]
    else:
        theirs, built = (
            [policy.q_net] if name == "dqn" else [policy.actor, policy.critic],
            [ours.agent],
        )
    widths, kinds = layers(*theirs)
    assert layers(*built) == (widths, kinds - {nn.Tanh} or kinds)
    if name == "recurrent_ppo":
        assert ours.config["recurrent_size"] == policy.lstm_actor.hidden_size
    optimizer = (policy if is_on_policy or name == "dqn" else policy.actor).optimizer
    assert type(ours.optimizer) is type(optimizer)
    for key in optimizer.defaults.keys() & {"eps", "betas", "alpha", "weight_decay"}:
        assert ours.optimizer.defaults[key] == optimizer.defaults[key]
