"""The trainer: it routes a config onto builder hooks, and runs the loop.

    python trainer.py env=Hopper-v5 num_frames=1e6

To change a part, subclass `Trainer` and override its hook. An override names only the config keys
that it uses, and a parameter with a new name becomes a new option.
"""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig

from briskrl import config as schema
from briskrl.agents import Agent
from briskrl.app import assembly, environments, evaluation
from briskrl.app.configuration import added_options, configure, configure_policy
from briskrl.app.lifecycle import open_run
from briskrl.app.routing import HOOKS, Router, hook, is_overridden, settings_of
from briskrl.app.run import Run
from briskrl.app.schedules import Schedules
from briskrl.backends.choose import choose_backend
from briskrl.backends.contract import LossSettings
from briskrl.callbacks import Callback
from briskrl.curricula.buffer_file import dump_buffer
from briskrl.curricula.builtin import Curriculum, adaptive, staged
from briskrl.curricula.replay import FailureBuffer, LevelBuffer, LevelReplay
from briskrl.envs.contract import Envs
from briskrl.envs.make import env_recipe
from briskrl.envs.vectorize import vectorize
from briskrl.networks.layers import widths
from briskrl.optimizers import make_optimizer, parameter_groups
from briskrl.policy import Policy
from briskrl.ppo import PPO
from briskrl.reporting.aggregators import InfosAggregator
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.episodes import SuccessCriterion
from briskrl.sampling.evaluation import Player
from briskrl.seeding import derive_seed
from briskrl.settings import hydra_job
from briskrl.settings.command_line import launch
from briskrl.settings.composition import from_config, from_keywords
from briskrl.storage.folder import BEST, CHECKPOINT

__all__ = ["Callback", "Trainer", "load_policy", "train"]


class Trainer:
    """Builds the parts of a run from its config, and trains."""

    # The loop

    @classmethod
    @hook
    def run(cls, mode: str) -> dict[str, Any]:
        """Train, evaluate or export, and return the summary."""
        router = Router.current()
        if mode == "export":
            return evaluation.export_saved(router)
        with open_run(router, schema.OPTIONS) as run:
            if mode == "eval":
                evaluation.evaluate_saved(run, router)
            elif not run.finished:
                cls._build(run, router)
                cls._train(run, router)
        return run.summary("finished")

    @classmethod
    def _build(cls, run: Run, router: Router) -> None:
        saved = run.folder.resume[1]["curriculum"] if run.folder.resume else None
        run.director = environments.start_curriculum(router, saved)
        envs = run.envs = environments.make_envs(run, router, evaluating=False)
        if router.config["eval_interval"] is not None:
            run.eval_envs = environments.make_envs(run, router, evaluating=True)
        minibatch_size = schema.check_minibatches(envs.num_envs, router.config)
        device = assembly.claim_device(run, router, envs, minibatch_size)
        run.agent = assembly.build_agent(router, envs, device)
        parts = {"envs": envs, "device": device, "agent": run.agent}
        run.optimizer = parts["optimizer"] = router.call("build_optimizer", **parts)
        run.rollouts = router.call("build_rollouts", **parts)
        run.ppo = router.call("build_ppo", **parts)
        run.schedules = router.build(Schedules, optimizer=run.optimizer, settings=run.ppo.settings)
        assembly.load_and_start(run, router)

        is_own = {
            "the agent": type(run.agent) is not Agent,
            "the optimiser": is_overridden(cls, "build_optimizer"),
            "the storage": type(run.rollouts).batch is not RolloutStorage.batch,
            "the loss": getattr(run.ppo.loss, "__func__", None) is not PPO.loss,
        }
        own = [part for part in is_own if is_own[part]]
        run.backend, reason = router.build(
            choose_backend, run.agent, run.optimizer, run.rollouts, run.ppo, own
        )
        assembly.announce(run, router, reason)

    @classmethod
    def _train(cls, run: Run, router: Router) -> None:
        if not run.resumed:
            cls._report_and_save(run, router)
        run.timer.start()
        while not run.finished:
            run.mark_boundary()
            scheduled = run.schedules.apply(run.frames)
            with run.timer.phase("collect"):
                episodes = run.sampler.collect(run.backend)
            run.record_rollout(episodes)
            with run.timer.phase("update"):
                statistics = run.ppo.update(run.rollouts, run.backend)
            run.record_update(episodes, statistics, scheduled)
            cls._report_and_save(run, router)

    @classmethod
    def _report_and_save(cls, run: Run, router: Router) -> None:
        run.agree()
        is_due = run.is_due(router.config["log_interval"]) or run.finished
        training = run.pop_metrics() if is_due else {}
        is_best = run.follow(training)
        evaluation = run.evaluator.take()
        is_best |= run.follow(evaluation)
        if training or run.finished:
            training |= run.pop_metrics()
        if metrics := training | evaluation | (run.timer.metrics(run.frames) if evaluation else {}):
            run.remember(metrics)
            router.call("report", run=run, frames=run.frames, metrics=metrics)
        run.agree()
        with run.timer.phase("save"):
            if is_best:
                router.call("save_checkpoint", run=run, path=run.log_dir / BEST)
            if run.finished or run.is_save_due:
                router.call("save_checkpoint", run=run, path=run.log_dir / CHECKPOINT)
                if run.director.buffer:
                    router.call("dump_failure_buffer", run=run, failure_buffer=run.director.buffer)

    # Hooks that build

    @classmethod
    @hook
    def make_env(
        cls,
        rank: int,
        seed: int,
        evaluating: bool,
        env: Any,
        env_kwargs: dict[str, Any],
        eval_env_kwargs: dict[str, Any],
        wrappers: list[Any],
        max_episode_steps: int | None,
        frame_stack: int,
        atari_preprocessing: bool,
        num_envs: int,
        render_mode: str | None = None,
    ) -> Any:
        """Return one environment. `rank` is its index, and `seed` is its own."""
        kwargs = env_kwargs | eval_env_kwargs if evaluating else env_kwargs
        options = wrappers, max_episode_steps, frame_stack, atari_preprocessing
        recipe = env_recipe(
            env, kwargs, *options, evaluating=evaluating, num_envs=num_envs, render_mode=render_mode
        )
        return recipe(rank, seed)

    @classmethod
    @hook
    def make_vec_envs(
        cls, evaluating: bool, task: Any, seed: int, num_envs: int, num_workers: int | str
    ) -> Any:
        """Return the environments: briskrl's own pool, an SB3 VecEnv or a Gymnasium VectorEnv."""
        router = Router.current()
        sizes = {"num_envs": num_envs, "num_workers": num_workers}
        how = environments.vectorization(router, evaluating, **sizes)
        factory = environments.task_variant(router, task, evaluating, num_envs=how.num_envs)
        return vectorize(factory, derive_seed(seed, evaluating), environments.encoding(router), how)

    @classmethod
    @hook
    def build_agent(
        cls,
        envs: Envs,
        encoder: Any,
        hidden_size: int | list[int],
        num_layers: int,
        critic_hidden_size: int | list[int] | None,
        shared_layers: int,
        activation: str,
        recurrent: str | bool,
        recurrent_size: int,
        log_std_init: float,
        normalize_obs: bool,
        normalize_reward: bool,
    ) -> Agent:
        return Agent(
            envs.layout,
            encoder=encoder,
            actor_widths=widths(hidden_size, num_layers),
            critic_widths=widths(
                hidden_size if critic_hidden_size is None else critic_hidden_size, num_layers
            ),
            shared_layers=shared_layers,
            activation=activation,
            recurrent="gru" if recurrent is True else recurrent or None,
            recurrent_size=recurrent_size,
            log_std_init=log_std_init,
            normalize_obs=normalize_obs,
            normalize_reward=normalize_reward,
        )

    @classmethod
    @hook
    def build_optimizer(
        cls,
        agent: Agent,
        learning_rate: float,
        critic_learning_rate: float | None,
        optimizer: Any,
        optimizer_kwargs: dict[str, Any],
    ) -> torch.optim.Optimizer:
        groups = parameter_groups(agent, critic_learning_rate)
        return make_optimizer(optimizer, groups, learning_rate, optimizer_kwargs)

    @classmethod
    @hook
    def build_rollouts(
        cls, envs: Envs, agent: Agent, device: torch.device, rollout_steps: int
    ) -> RolloutStorage:
        storage = partial(
            RolloutStorage, rollout_steps, envs.num_envs, envs.layout, agent.state_size
        )
        assembly.require_room(storage(torch.device("meta")), device)
        return storage(device)

    @classmethod
    @hook
    def build_ppo(
        cls,
        agent: Agent,
        envs: Envs,
        seed: int,
        rollout_steps: int,
        ppo_epoch: int,
        minibatch_size: int | None,
        num_minibatches: int | None,
        clip_param: float | None,
        clip_value: bool | float,
        entropy_coef: float,
        value_loss_coef: float,
        normalize_advantage: bool,
        gamma: float,
        gae_lambda: float,
        target_kl: float | None,
        vtrace_rho: float,
        vtrace_c: float,
    ) -> PPO:
        samples = envs.num_envs * rollout_steps
        size = minibatch_size or min(samples, schema.DEFAULT_MINIBATCH_SIZE)
        return PPO(
            agent,
            LossSettings(
                clip_param or math.inf,
                clip_value,
                entropy_coef,
                value_loss_coef,
                normalize_advantage,
            ),
            gamma=gamma,
            gae_lambda=gae_lambda,
            ppo_epoch=ppo_epoch,
            minibatch_size=samples / num_minibatches if num_minibatches else size,
            target_kl=target_kl,
            vtrace_limits=(vtrace_rho, vtrace_c),
            generator=np.random.default_rng(derive_seed(seed, "minibatches")),
        )

    @classmethod
    @hook
    def build_infos_aggregator(cls) -> InfosAggregator:
        """Return an object with `update(episodes)` and `pop(prefix)`, which returns metrics."""
        return InfosAggregator()

    @classmethod
    @hook
    def initialize_curriculum(
        cls,
        curriculum_state: dict[str, Any],
        curriculum_kind: str,
        curriculum_tasks: list[Any],
        curriculum_window: int,
        curriculum_threshold: float,
        curriculum_rehearsal: float,
        curriculum_floor: float,
    ) -> Curriculum | None:
        """Return a generator of tasks. It keeps in `curriculum_state` what a resume needs."""
        common = curriculum_state, curriculum_tasks, curriculum_window
        if curriculum_kind == "staged":
            return staged(*common, curriculum_threshold, curriculum_rehearsal)
        return adaptive(*common, curriculum_floor) if curriculum_kind == "adaptive" else None

    @classmethod
    @hook
    def build_failure_buffer(
        cls,
        failure_buffer_size: int | None,
        failure_buffer_priority: str,
        failure_buffer_target: float,
        failure_buffer_share: float,
        failure_buffer_temperature: float,
        failure_buffer_staleness: float,
    ) -> LevelBuffer | None:
        if not failure_buffer_size:
            return None
        if failure_buffer_priority == "failure":
            return FailureBuffer(failure_buffer_size, failure_buffer_target)
        ranking = failure_buffer_temperature, failure_buffer_staleness
        return LevelReplay(failure_buffer_size, failure_buffer_share, *ranking)

    # Hooks that act on the run

    @classmethod
    @hook
    def evaluate(
        cls,
        run: Run,
        seed: int,
        eval_episodes: int,
        eval_seeds: list[int] | None,
        eval_steps: int,
        eval_deterministic: bool,
        eval_suites: dict[str, Any],
        success_return: float | None,
    ) -> dict[str, float]:
        """Play the same episodes as in every other pass, and return the metrics."""
        assert run.eval_envs is not None
        player = Player(
            run.agent,
            run.eval_envs,
            SuccessCriterion(success_return),
            eval_steps,
            eval_deterministic,
        )
        return evaluation.play_suites(run, player, eval_suites, seed, eval_episodes, eval_seeds)

    @classmethod
    @hook
    def report(cls, run: Run, frames: int, metrics: dict[str, float]) -> None:
        run.write(frames, metrics)

    @classmethod
    @hook
    def save_checkpoint(cls, run: Run, path: Path) -> None:
        run.save(path)

    @classmethod
    @hook
    def load_checkpoint(cls, run: Run, path: Path, vec_normalize_path: Path | None) -> None:
        normalizers = None if run.resumed else vec_normalize_path
        run.load_state_dict(Router.current().checkpoints.find(Path(path), normalizers).state)

    @classmethod
    @hook
    def dump_failure_buffer(cls, run: Run, failure_buffer: LevelBuffer, log_dir: Path) -> None:
        dump_buffer(log_dir, failure_buffer, run.director.table)

    # From a config to the hooks' arguments

    @classmethod
    @hook
    def args_to_methods(cls) -> dict[str, list[str]]:
        """Return the routing table: for each hook, the config keys that it names."""
        return {name: list(settings_of(cls, name)) for name in HOOKS}

    @classmethod
    @hook
    def structure_config(cls, config: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Return, for each hook, its arguments from the flat config."""
        table = Router.current().call("args_to_methods")
        return {name: {key: config[key] for key in table[name] if key in config} for name in table}

    # Ways in

    @classmethod
    def cli(cls) -> None:
        """Be the command line, with the options that a subclass has added."""
        launch(cls.main, schema.OPTIONS, added_options(cls))

    @classmethod
    def main(cls, cfg: DictConfig | Mapping[str, Any]) -> float | None:
        """Run a composed config. Return the last `best_metric`, with its sign, for a sweeper."""
        composition = from_config(cfg)
        with hydra_job.recording_refusal(composition.log_dir):
            router = configure(cls, composition)
        summary: dict[str, float] = router.call("run")
        name = router.config["best_metric"]
        if name.lstrip("-") not in summary:
            return hydra_job.refuse_if_searching(name)
        return -summary[name[1:]] if name.startswith("-") else summary[name]

    @classmethod
    def train(cls, **settings: Any) -> dict[str, Any]:
        """Run with the command line's keys as arguments, and return the summary."""
        summary: dict[str, Any] = configure(cls, from_keywords(settings)).call("run")
        return summary

    @classmethod
    def load_policy(cls, path: str | Path, **settings: Any) -> Policy:
        """Load the policy of a run folder, a checkpoint or an SB3 zip. No environment is made.

        Args:
            settings: `device`, `vec_normalize_path`, or an `encoder` that cannot be imported.
        """
        router, checkpoint = configure_policy(cls, path, settings)
        return Policy(assembly.rebuild_agent(router, checkpoint.state))


train = Trainer.train
load_policy = Trainer.load_policy

if __name__ == "__main__":
    import briskrl  # so that there is one Trainer class, whoever else imports this module

    briskrl.Trainer.cli()
