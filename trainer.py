"""The trainer: it routes a config onto builder hooks, and runs the loop.

    python trainer.py env=Hopper-v5 num_frames=1e6

To change a part, subclass `Trainer` and override its hook. An override names only the config keys
that it uses, and a parameter with a new name becomes a new option. What follows the `*` in
a hook's signature is no key, and no override gets it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from omegaconf import DictConfig

from briskrl.agents import Agent
from briskrl.algorithm import Algorithm
from briskrl.app import entry, environments, modes
from briskrl.app.building import build_training
from briskrl.app.callbacks import Callbacks
from briskrl.app.checking import check
from briskrl.app.exporting import export_saved
from briskrl.app.hooks import HOOKS, settings_of
from briskrl.app.job import open_job
from briskrl.app.room import making_room
from briskrl.app.routing import Router, hook
from briskrl.app.run import Run
from briskrl.app.training import Training
from briskrl.backends.contract import Loss, LossSettings
from briskrl.callbacks import Callback
from briskrl.config import DEFAULT_MINIBATCH_SIZE
from briskrl.curricula.buffer_file import dump_buffer
from briskrl.curricula.builtin import Curriculum, adaptive, staged
from briskrl.curricula.replay import FailureBuffer, LevelBuffer, LevelReplay
from briskrl.datasets.source import DatasetSource
from briskrl.distributed import ProcessGroup
from briskrl.envs.contract import Envs
from briskrl.envs.frames import Padding
from briskrl.envs.make import EnvRecipe, EnvSetting, WrapperSetting
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.errors import UserError
from briskrl.interfaces import Sampler
from briskrl.learner import Learner
from briskrl.networks.encoders import EncoderSetting
from briskrl.networks.layers import widths
from briskrl.optimizers import OptimizerSetting, make_optimizer, parameter_groups
from briskrl.policies import Parts
from briskrl.ppo import PPO
from briskrl.replay.building import ReplayBuffer, ReplaySettings, replay_buffer
from briskrl.reporting.aggregators import Aggregator, InfosAggregator
from briskrl.rewards.building import RewardModel, RewardModelSetting, build_model
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.search.sweeper import offer_search
from briskrl.seeding import derive_seed, separate_randomness
from briskrl.state import State
from briskrl.storage.folder import BEST, CHECKPOINT, Summary

__all__ = ["Callback", "Learner", "Trainer", "load_policy", "train"]
Part = TypeVar("Part")


class Trainer:
    """Builds the parts of a run from its config, and trains.

    Attributes:
        defaults: a subclass's values for any keys, laid over its algorithm's.
    """

    defaults: ClassVar[Mapping[str, object]] = {}

    # The loop

    @classmethod
    @hook
    def run(cls, mode: str, *, router: Router) -> Summary:
        """Train, check, evaluate, record or export, and return the summary."""
        if mode == "export":
            return export_saved(router)
        return making_room(router, check if mode == "check" else partial(cls._run_job, mode))

    @classmethod
    def _run_job(cls, mode: str, router: Router) -> Summary:
        with separate_randomness(derive_seed(router.config["seed"], "callbacks")):
            of_method = router.call("build_callbacks") if mode == "train" else []
            callbacks = Callbacks([*of_method, *router.config["callbacks"]])
        with open_job(router) as job:
            if mode in ("eval", "record"):
                modes.evaluate_saved(job, callbacks)
            elif job.has_work:
                with job.recording_failure():
                    training = build_training(job, callbacks)  # calls the hooks that build
                with training.running():
                    cls._train(training)
        return job.reports.summary(job.progress.ending)

    @classmethod
    def _train(cls, training: Training) -> None:
        run, sampler = training.run, training.sampler
        learner, rollouts, timer = run.learner, run.rollouts, run.timer
        if not run.resumed or training.resume_round():
            cls._report_and_save(training)  # in a new run, it evaluates the untrained policy
        collecting, updating = timer.phase("collect"), timer.phase("update")
        timer.start()
        while not run.finished:
            training.before_round()  # signals, steering and schedules
            episodes: list[Episode] = []
            for _ in range(training.rollouts_in_round()):  # for PPO, one
                with collecting:
                    ended = sampler.collect(learner.actor)
                    training.after_collecting()  # any learned rewards
                    learner.prepare(rollouts)
                training.after_rollout(ended)  # on_episode and on_rollout
                with updating:
                    statistics = learner.update(rollouts)
                episodes += ended
            training.after_round(episodes, statistics)  # metrics, the curriculum and on_update
            cls._report_and_save(training)

    @classmethod
    def _report_and_save(cls, training: Training) -> None:
        """Report, evaluate and save, each if it is due. At the end of a run all three are."""
        run, job = training.run, training.job
        router, progress = job.router, job.progress
        training.before_evaluation()

        # `best_metric` may be one of training's or one of evaluation's. If it reaches `stop_at`,
        # the run is finished from there on, so `run.finished` is asked anew each time.
        is_report_due = progress.is_due(job.config["log_interval"])
        metrics = training.gather_metrics() if is_report_due or run.finished else {}
        is_best = progress.track_best(metrics)
        evaluation = training.evaluator.evaluate_if_due()
        is_best |= progress.track_best(evaluation)

        # Again: callbacks may have logged during the pass, or the pass may have finished the run.
        if is_report_due or run.finished:
            metrics |= training.gather_metrics()
        if evaluation:
            metrics |= evaluation | run.timer.metrics(run.frames)
        if metrics:
            job.reports.add_to_summary(metrics)  # also if an override of `report` drops some
            router.call("report", run=run, frames=run.frames, metrics=metrics)

        training.sync_ranks()  # only rank 0 evaluates
        is_checkpoint_due = training.checkpointer.is_due()
        with run.timer.phase("save"):
            if is_best:
                router.call("save_checkpoint", run=run, path=run.log_dir / BEST)
            training.end_round()
            if is_checkpoint_due:
                router.call("save_checkpoint", run=run, path=run.log_dir / CHECKPOINT)
                training.dump_buffer()

    # Hooks that build

    @classmethod
    @hook
    def make_env(
        cls,
        rank: int,
        seed: int,
        evaluating: bool,
        env: EnvSetting,
        env_kwargs: dict[str, object],
        eval_env_kwargs: dict[str, object],
        wrappers: list[WrapperSetting],
        max_episode_steps: int | None,
        frame_stack: int,
        atari_preprocessing: bool,
        num_envs: int,
        render_mode: str | None = None,
        atari_protocol: bool = False,
        frame_padding: Padding = "first",
    ) -> Any:
        """Return one environment. `rank` is its index, and `seed` is its own."""
        kwargs = env_kwargs | eval_env_kwargs if evaluating else env_kwargs
        recipe = EnvRecipe(
            env,
            env_kwargs=kwargs,
            wrappers=wrappers,
            max_episode_steps=max_episode_steps,
            frame_stack=frame_stack,
            atari_preprocessing=atari_preprocessing,
            evaluating=evaluating,
            num_envs=num_envs,
            render_mode=render_mode,
            atari_protocol=atari_protocol,
            frame_padding=frame_padding,
        )
        return recipe(rank, seed)

    @classmethod
    @hook
    def make_vec_envs(
        cls,
        evaluating: bool,
        task: object,
        seed: int,
        num_envs: int,
        num_workers: int | str,
        *,
        router: Router,
    ) -> Any:
        """Return the environments: briskrl's own pool, an SB3 VecEnv or a Gymnasium VectorEnv."""
        return environments.vectorized(router, evaluating, task, seed, num_envs, num_workers)

    @classmethod
    @hook
    def build_agent(
        cls,
        envs: Envs,
        encoder: EncoderSetting,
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
        layer_norm: bool,
        orthogonal_init: bool,
        action_distribution: str,
        state_dependent_std: bool,
        exploration: str,
        gsde_interval: int | None,
        noise_beta: float,
        scale_actions: bool | str,
        obs_clip: float | None,
        reward_clip: float | None,
        normalize_epsilon: float,
        entity_size: int,
        graph_layers: int,
        *,
        method: Algorithm,
        agent_class: Callable[..., Agent] | None = None,
    ) -> Agent:
        """For PPO, return an `Agent` with these arguments."""
        network = dict(  # noqa: C408 (they are keyword arguments)
            encoder=encoder,
            actor_widths=widths(hidden_size, num_layers),
            critic_widths=widths(
                hidden_size if critic_hidden_size is None else critic_hidden_size, num_layers
            ),
            shared_layers=shared_layers,
            activation=activation,
            layer_norm=layer_norm,
            orthogonal_init=orthogonal_init,
            recurrent="gru" if recurrent is True else recurrent or None,
            recurrent_size=recurrent_size,
            action_distribution=action_distribution,
            log_std_init=log_std_init,
            state_dependent_std=state_dependent_std,
            exploration=exploration,
            gsde_interval=gsde_interval,
            noise_beta=noise_beta,
            normalize_obs=normalize_obs,
            normalize_reward=normalize_reward,
            scale_actions=scale_actions,
            obs_clip=obs_clip,
            reward_clip=reward_clip,
            normalize_epsilon=normalize_epsilon,
            entity_size=entity_size,
            graph_layers=graph_layers,
        )
        agent = method.using(agent_class=agent_class).agent(envs.layout, network)
        return _as_asked(agent, agent_class)

    @classmethod
    @hook
    def build_optimizer(
        cls,
        agent: Agent,
        learning_rate: float,
        critic_learning_rate: float | None,
        optimizer: OptimizerSetting,
        optimizer_kwargs: dict[str, object],
        schedule_actor_ramp: bool,
    ) -> torch.optim.Optimizer:
        if schedule_actor_ramp and critic_learning_rate is None:  # the ramp is for the first group
            critic_learning_rate = learning_rate
        groups = parameter_groups(agent, critic_learning_rate)
        return make_optimizer(optimizer, groups, learning_rate, optimizer_kwargs)

    @classmethod
    @hook
    def build_rollouts(
        cls,
        envs: Envs,
        agent: Agent,
        device: torch.device,
        rollout_steps: int,
        *,
        method: Algorithm,
    ) -> RolloutStorage:
        return method.rollouts(rollout_steps, envs, agent, device)

    @classmethod
    @hook
    def build_learner(
        cls,
        envs: Envs,
        device: torch.device,
        agent: Agent,
        optimizer: torch.optim.Optimizer,
        rollouts: RolloutStorage,
        process_group: ProcessGroup,
        parts: Parts,
        *,
        method: Algorithm,
        learner_class: Callable[..., Learner] | None = None,
    ) -> Learner:
        """For PPO, return a `PPOLearner` around the result of `build_ppo`."""
        own = {"envs": envs, "agent": agent, "optimizer": optimizer, "rollouts": rollouts}
        parts = replace(parts, **own, group=process_group)  # type: ignore[arg-type]
        return _as_asked(method.using(learner_class=learner_class).learner(parts), learner_class)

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
        advantage_noise: float | str,
        *,
        loss: Loss | None = None,
    ) -> PPO:
        if isinstance(advantage_noise, str):  # 0.05 means something only for returns of scale 1
            advantage_noise = 0.05 if getattr(agent, "reward_normalizer", None) else 0.0
        samples = math.ceil(envs.moves_per_step * rollout_steps)
        size = minibatch_size or min(samples, DEFAULT_MINIBATCH_SIZE)
        return PPO(
            agent,
            LossSettings(
                clip_param=clip_param or math.inf,
                clip_value=clip_value,
                entropy_coef=entropy_coef,
                value_loss_coef=value_loss_coef,
                normalize_advantage=normalize_advantage,
                advantage_noise=advantage_noise,
            ),
            gamma=gamma,
            gae_lambda=gae_lambda,
            ppo_epoch=ppo_epoch,
            minibatch_size=samples / num_minibatches if num_minibatches else size,
            target_kl=target_kl,
            vtrace_limits=(vtrace_rho, vtrace_c),
            generator=np.random.default_rng(derive_seed(seed, "minibatches")),
            loss_function=loss,
        )

    @classmethod
    @hook
    def build_replay_buffer(
        cls,
        envs: Envs,
        agent: Agent,
        device: torch.device,
        gamma: float,
        frame_stack: int,
        replay_buffer_size: int,
        replay_buffer_n_step: int,
        replay_buffer_priority: float,
        replay_buffer_importance: float,
        replay_buffer_hindsight: bool | int,
        replay_buffer_check_goals: bool,
        *,
        method: Algorithm,
    ) -> ReplayBuffer:
        """Return what an off-policy learner keeps its experience in."""
        settings = ReplaySettings(
            size=replay_buffer_size,
            n_step=replay_buffer_n_step,
            priority=replay_buffer_priority,
            importance=replay_buffer_importance,
            hindsight=replay_buffer_hindsight,
            check_goals=replay_buffer_check_goals,
        )
        return replay_buffer(envs, agent, device, settings, gamma, frame_stack, method.sequences())

    @classmethod
    @hook
    def build_reward_model(
        cls, envs: Envs, reward_model: RewardModelSetting, *, router: Router, dataset: DatasetSource
    ) -> RewardModel | None:
        """Return what replaces the rewards that the learner reads, or adds to them."""
        is_off_policy = router.schema.applies("dataset_replay")
        return build_model(reward_model, envs.layout, router.config, dataset, is_off_policy)

    @classmethod
    @hook
    def build_sampler(
        cls,
        envs: Envs,
        agent: Agent,
        rollouts: RolloutStorage,
        scheduler: EpisodeScheduler,
        sampler: str,
        success_return: float | None,
        stagger_steps: int,
        *,
        method: Algorithm,
        parts: Parts,
    ) -> Sampler:
        """Return what steps the environments and fills the rollouts."""
        keys = {
            "sampler": sampler,
            "success_return": success_return,
            "stagger_steps": stagger_steps,
        }
        parts = replace(parts, envs=envs, agent=agent, rollouts=rollouts)
        return method.using(**keys).sampler(parts, scheduler)

    @classmethod
    @hook
    def build_callbacks(cls, *, method: Algorithm) -> list[object]:
        """Return those that are a part of the method. The user's `callbacks` come after them."""
        return method.callbacks()

    @classmethod
    @hook
    def build_infos_aggregator(cls) -> Aggregator:
        """Return an object with `update(episodes)` and `pop(prefix)`, which returns metrics."""
        return InfosAggregator()

    @classmethod
    @hook
    def initialize_curriculum(
        cls,
        curriculum_state: State,
        curriculum_kind: str,
        curriculum_tasks: list[object],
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
        eval_suites: dict[str, object],
        success_return: float | None,
    ) -> dict[str, float]:
        """Play the same episodes as in every other pass, and return the metrics."""
        assert run.suites is not None
        criterion = SuccessCriterion(success_return, has_seen_key=run.has_reported_success)
        sampler = run.suites.sampler(run.agent, criterion, eval_steps, eval_deterministic)
        played = run.suites.play(sampler, eval_suites, seed, eval_episodes, eval_seeds)
        run.eval_episodes |= played
        return run.suites.metrics(played)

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
    def load_checkpoint(
        cls, run: Run, path: Path, vec_normalize_path: Path | None, *, router: Router
    ) -> None:
        normalizers = None if run.resumed else vec_normalize_path
        run.load_state_dict(router.checkpoints.find(Path(path), normalizers).state)

    @classmethod
    @hook
    def dump_failure_buffer(cls, run: Run, failure_buffer: LevelBuffer, log_dir: Path) -> None:
        assert run.tasks is not None
        dump_buffer(log_dir, failure_buffer, run.tasks)

    # From a config to the hooks' arguments

    @classmethod
    @hook
    def args_to_methods(cls) -> dict[str, list[str]]:
        """Return the routing table: for each hook, the config keys that it names."""
        return {name: list(settings_of(cls, name)) for name in HOOKS}

    @classmethod
    @hook
    def structure_config(
        cls, config: dict[str, Any], *, router: Router
    ) -> dict[str, dict[str, Any]]:
        """Return, for each hook, its arguments from the flat config."""
        table = router.call("args_to_methods")
        return {name: {key: config[key] for key in table[name] if key in config} for name in table}

    # Ways in

    @classmethod
    def cli(cls) -> None:
        """Be the command line, with the options that a subclass has added."""
        offer_search(cls)
        entry.launch(cls, cls.main)

    @classmethod
    def main(cls, cfg: DictConfig | Mapping[str, object]) -> float | None:
        """Run a composed config. Return the last `best_metric`, with its sign, for a sweeper."""
        return entry.run_config(cls, cfg)

    @classmethod
    def train(cls, **settings: object) -> Summary:
        """Run with the command line's keys as arguments, and return the summary."""
        return entry.run_keywords(cls, settings)

    @classmethod
    def load_policy(cls, path: str | Path, **settings: object) -> modes.AnyPolicy:
        """Load a run folder's result, a checkpoint or an SB3 zip. No environment is made.

        Args:
            settings: `device`, `trust_code`, `vec_normalize_path`, or an `encoder` or `algorithm`
                that cannot be imported.
        """
        return modes.load_policy(cls, path, settings)


def _as_asked(part: Part, kind: object) -> Part:
    if isinstance(kind, type) and not isinstance(part, kind):
        raise UserError(f"The algorithm has built a {type(part).__name__}, and no {kind.__name__}.")
    return part


train = Trainer.train
load_policy = Trainer.load_policy

if __name__ == "__main__":
    import briskrl  # so that there is one Trainer class, whoever else imports this module

    briskrl.Trainer.cli()
