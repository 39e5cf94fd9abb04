"""Build a training run from the trainer's hooks, in order."""

from typing import cast

import numpy as np
import torch

from briskrl.agents import Agent
from briskrl.app import provenance, resources
from briskrl.app.agent_check import check_agent, dropped_options
from briskrl.app.cadence import Cadence
from briskrl.app.callbacks import Callbacks
from briskrl.app.checkpointing import Checkpointer
from briskrl.app.compatibility import (
    needs_of,
    refuse_incompatible,
    shortfalls_of_envs,
    shortfalls_of_learner,
)
from briskrl.app.critic_warmup import CriticWarmup
from briskrl.app.env_defaults import apply_env_defaults
from briskrl.app.environments import (
    make_envs,
    make_eval_envs,
    policies_of,
    start_curriculum,
    task_definer,
)
from briskrl.app.evaluation import evaluation_suites
from briskrl.app.evaluators import BackgroundEvaluator, Evaluator
from briskrl.app.hooks import is_overridden
from briskrl.app.job import Job
from briskrl.app.loading import list_differences
from briskrl.app.metrics import Metrics
from briskrl.app.outputs import open_outputs
from briskrl.app.recovery import Recovery
from briskrl.app.replay_buffers import buffer_files_of, replay_buffer_of, use_dataset
from briskrl.app.rollout_fields import RolloutFields
from briskrl.app.routing import Router
from briskrl.app.run import Run
from briskrl.app.sampling_state import SamplingState
from briskrl.app.schedules import Schedules
from briskrl.app.snapshots import Snapshots
from briskrl.app.steering import Steering
from briskrl.app.training import Training
from briskrl.app.unused import report_unused, unused_keys
from briskrl.app.user_state import UserState, attributes_of, unsaved_in_envs
from briskrl.backends.engine import BackendOptions
from briskrl.config import check_minibatches, minibatch_size
from briskrl.curricula.buffer_file import load_buffer
from briskrl.curricula.manager import CurriculumManager
from briskrl.curricula.replay import LevelBuffer
from briskrl.curricula.source import TaskSource
from briskrl.datasets.settings import DatasetSettings
from briskrl.datasets.source import DatasetSource
from briskrl.devices import move_module
from briskrl.envs.contract import Envs
from briskrl.envs.pool import Pool
from briskrl.errors import UserError, notify
from briskrl.games.learners import one_learner
from briskrl.games.views import SavedPolicyEnvs
from briskrl.interfaces import Sampler
from briskrl.learner import Learner
from briskrl.networks.normalizers import normalizers_of
from briskrl.policies import Parts, Policies
from briskrl.rewards.building import learned_rewards
from briskrl.rewards.learned import LearnedRewards
from briskrl.rewards.settings import RewardSettings
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.seeding import derive_seed, separate_randomness
from briskrl.settings.stored_form import stored
from briskrl.spaces.layout import Layout
from briskrl.state import State, Stateful
from briskrl.storage.checkpoints import Checkpoint
from briskrl.storage.folder import STEER
from briskrl.storage.optimizer_state import OptimizerState


def build_training(job: Job, callbacks: Callbacks) -> Training:
    """Build every part, load any checkpoint, and open the loggers. No episode has begun yet."""
    router, config, group, resume = job.router, job.config, job.process.group, job.folder.resume

    # The environments. The curriculum's first task decides how they are built.
    source = start_curriculum(router, resume)
    envs, eval_envs = _build_envs(job, source)
    seeded = config["seed_episodes"]
    if seeded == "auto":
        seeded = envs.seeds_each and not envs.seeding_is_costly

    # Each policy's agent, rollout storage and learner.
    policies = policies_of(router, envs, resume)
    apply_env_defaults(job, policies, is_evaluated=eval_envs is not None)
    views = policies.views()
    view = next(iter(views.values()))
    batch_size = minibatch_size(view.moves_per_step, config)
    device = resources.claim_device(job, view.layout, batch_size, envs.device)
    dataset = DatasetSource(router.method.read(DatasetSettings), view)
    built = {
        name: _build_policy(job, policies, name, views[name], device, dataset) for name in views
    }
    learners = {name: each for name, (_, each) in built.items()}
    (parts, first_learner), learner = next(iter(built.values())), one_learner(learners)
    agent, rollouts = parts.agent, parts.rollouts

    # The stages.
    decays = router.method.decays_learning_rate and first_learner.takes_decay
    warmup = router.build(CriticWarmup, policies.agents.values())
    schedules = router.build(
        Schedules, learner, warmup, auto_decays=decays, finished_at=_finished_at(resume)
    )
    rewards = _build_rewards(router, parts, learner)
    use_dataset(job, dataset, learner, rewards)

    buffer: LevelBuffer | None = router.call("build_failure_buffer")
    needs = needs_of(config, source.is_active, buffer, group.size)
    refuse_incompatible(
        needs, shortfalls_of_envs(envs, eval_envs, seeded) | shortfalls_of_learner(learner)
    )
    if callbacks.listens_to("on_targets") and not first_learner.computes_advantages:
        raise UserError("on_targets needs a learner with computes_advantages, as PPO's has.")

    # The sampler, the metrics and the curriculum.
    scheduler = EpisodeScheduler(config["seed"], group.rank, envs.num_envs, seeded, buffer)
    context = {"envs": view, "device": device, "agent": agent, "rollouts": rollouts}
    sampler: Sampler = router.call("build_sampler", **context, scheduler=scheduler, parts=parts)
    if not hasattr(sampler, "collect"):
        raise _wrong_result("build_sampler", "a Sampler", sampler)
    job.process.resources.callback(sampler.close)
    tasks = source.task_table(task_definer(router, envs, evaluating=False))
    aggregator = router.call("build_infos_aggregator")
    metrics = Metrics(aggregator, envs.layout.encoding.step_infos)
    curriculum = router.build(
        CurriculumManager,
        source,
        tasks,
        buffer,
        envs,
        sampler,
        scheduler,
        group,
        rollouts,
        metrics.means,
    )
    if buffer is not None and config["failure_buffer_load_path"] and not resume:
        load_buffer(config["failure_buffer_load_path"], buffer, tasks)

    # Evaluation and checkpoints.
    suites = evaluation_suites(router, eval_envs, source, policies) if eval_envs else None
    helpers = {
        "trainer": router.owner,
        "aggregator": aggregator,
        "evaluation's aggregator": suites.infos if suites else None,
        "reward_model": rewards.model if rewards else None,
        "sampler": sampler,
        "failure buffer": buffer,
        **{key: x for key, x in config.items() if key.startswith("schedule_") and callable(x)},
        **policies.helpers,
        **{f"callback {name}": each for name, each in callbacks.by_name.items()},
    }
    attributes = attributes_of(policies.agents, learners, helpers, device)
    optimizer = OptimizerState(learner.optimizer, agent.named_parameters, attributes.parameters)
    optimizers = [optimizer, *getattr(learner, "other_optimizers", {}).values()]
    user_state = UserState(attributes, optimizers, policies.agents, warmup)
    cadence = Cadence(job)
    stateful: dict[str, Stateful] = {
        "optimizer": optimizer,
        "frozen": user_state,
        learner.checkpoint_key: learner,
        "schedules": schedules,
        "sampler": SamplingState(sampler, rollouts, curriculum.scores),
        "curriculum": curriculum,
        "callbacks": callbacks,
        "backend": job.checks,
        "cadence": cadence,
        **metrics.parts(),
    }
    if rewards:
        stateful["reward_model"] = rewards
    if suites and eval_envs is not envs:
        stateful["evaluation"] = suites
    checkpointer = Checkpointer(
        job,
        policies,
        stateful,
        required=(learner.checkpoint_key,),
        unsaved=lambda: [
            *unsaved_in_envs(envs, suites, seeded, sampler),
            *source.unsaved(),
            *user_state.unsaved(),
        ],
        buffer=buffer_files_of(job, learner),
        user_state=user_state,
    )
    if config["cluster"]:
        config["cluster"].before_waiting = checkpointer.save_snapshot
    run = Run(
        job,
        policies=policies,
        learner=learner,
        tasks=tasks,
        suites=suites,
        metrics=metrics,
        checkpointer=checkpointer,
        reward_model=rewards.model if rewards else None,
    )
    recovers = isinstance(envs, Pool) and envs.rules.recovers
    recovery = Recovery(cast(Pool, envs), job.reports) if recovers else None
    evaluator_class = BackgroundEvaluator if config["sampler"] == "async" else Evaluator

    # Record what was built and which keys had an effect. Then load, and open the outputs.
    ppo = getattr(first_learner, "ppo", None)
    made = {
        "agent": agent,
        "encoder": getattr(getattr(agent, "encoder", None), "module", None),
        "learner": first_learner,
        "ppo": ppo,
        "loss": getattr(ppo, "loss_function", None),
        "optimizer": learner.optimizer,
        "rollouts": rollouts,
        "sampler": sampler,
        "replay buffer": replay_buffer_of(learner),
        "reward model": run.reward_model,
        "failure buffer": buffer,
        "aggregator": aggregator,
    }
    unused = unused_keys(router, envs, learner, rewards)
    unused += sorted(dropped_options(agent, router) - {*unused})
    _complete_provenance(job, provenance.describe_parts(made, envs.identity, unused), dataset)
    _load_checkpoint(job, run)
    job.write_config()
    provenance.write_provenance(run.log_dir, job.provenance)
    open_outputs(job, view.layout, callbacks, sampler)
    return Training(
        job=job,
        run=run,
        sampler=sampler,
        scheduler=scheduler,
        curriculum=curriculum,
        schedules=schedules,
        steering=Steering(run.log_dir / STEER, schedules.configured, run.frames),
        metrics=metrics,
        evaluator=evaluator_class(job, run, callbacks, sampler, cadence),
        checkpointer=checkpointer,
        callbacks=callbacks,
        needs=needs,
        fields=[RolloutFields(each) for each in policies.rollouts.values()],
        snapshots=Snapshots(job, checkpointer),
        stages=[each for each in (rewards, schedules, warmup, curriculum, recovery) if each],
    )


def _build_policy(
    job: Job,
    policies: Policies,
    name: str,
    envs: Envs,
    device: torch.device,
    dataset: DatasetSource,
) -> tuple[Parts, Learner]:
    router, group = job.router, job.process.group
    agent = policies.agents[name] = build_agent(router, envs, device)
    check_agent(agent)
    context = {"envs": envs, "device": device, "agent": agent}
    optimizer = router.call("build_optimizer", **context)
    rollouts = router.call("build_rollouts", **context, optimizer=optimizer)
    policies.add_rollouts(name, rollouts)
    generator = np.random.default_rng(derive_seed(job.config["seed"], "minibatches"))
    options = router.build(BackendOptions, checks=job.checks)
    parts = Parts(
        envs, agent, optimizer, rollouts, group, generator, options, policies, dataset, router.offer
    )
    context |= {"optimizer": optimizer, "rollouts": rollouts, "process_group": group}
    learner = router.call("build_learner", **context, parts=parts)
    if not isinstance(learner, Learner):
        raise _wrong_result("build_learner", "a briskrl.Learner", learner)
    return parts, learner


def _build_rewards(router: Router, parts: Parts, learner: Learner) -> LearnedRewards | None:
    """Build the run's reward model, if it has one. It starts the same on every rank."""
    seed = parts.group.gather(derive_seed(router.config["seed"], "reward model"))[0]
    with separate_randomness(seed):
        context = {"envs": parts.envs, "device": parts.rollouts.device, "dataset": parts.dataset}
        model = router.call("build_reward_model", **context)
    if model is None:
        return None
    if parts.rollouts.num_games or not router.schema.applies("reward_model_weight"):
        raise UserError("A reward model needs one agent that plays: no game, and no cloning.")
    settings, generator = router.method.read(RewardSettings), np.random.default_rng(seed)
    return learned_rewards(model, settings, learner, parts.options, parts.group, generator)


def _finished_at(resume: Checkpoint | None) -> int | None:
    is_finished = resume is not None and resume.state["summary"]["status"] == "finished"
    return resume.state["frames"] if resume and is_finished else None


def _wrong_result(hook: str, wanted: str, found: object) -> UserError:
    return UserError(
        f"{hook} must return {wanted}, not a {type(found).__name__}. If your method is not meant"
        " as that hook, rename it."
    )


def _build_envs(job: Job, source: TaskSource) -> tuple[Envs, Envs | None]:
    """Return the environments for training, and any for evaluation."""
    config, owner = job.config, job.router.owner
    # Workers take seconds to start, so a wrong minibatch size is refused first. That is possible
    # only for the built-in pool: other vector environments may not have `num_envs` environments.
    has_workers = config["num_workers"] not in (0, "auto")
    is_built_in = not any(is_overridden(owner, h) for h in ("make_vec_envs", "build_learner"))
    is_game = str(config["env"]).startswith(("pettingzoo:", "openspiel:"))  # it has more samples
    is_game |= config["multi_agent_from_spaces"]
    if has_workers and is_built_in and not is_game and job.router.schema.applies("ppo_epoch"):
        check_minibatches(config["num_envs"], config)
    router, closing = job.router, job.process.resources
    envs = make_envs(router, closing, source.first, evaluating=False)
    if envs.num_envs != config["num_envs"]:
        notify(
            f"num_envs={config['num_envs']} is not used: {envs.description} has {envs.num_envs}."
        )
    if config["eval_interval"] is None:
        return envs, None
    return envs, make_eval_envs(router, closing, source, envs)


def build_agent(
    router: Router, envs: Envs | SavedPolicyEnvs | Layout, device: torch.device
) -> Agent:
    if router.arguments("build_agent")["log_std_init"] == "auto":
        router = router.replace(log_std_init=router.method.log_std_init(envs.layout))
    agent: Agent = router.call("build_agent", envs=envs, device=device)
    if not (isinstance(agent, torch.nn.Module) and hasattr(agent, "layout")):
        raise UserError(
            f"build_agent must return an Agent, not a {type(agent).__name__}. To use a module of"
            " your own, return super().build_agent(encoder=module), or subclass"
            " briskrl.agents.Agent."
        )
    if router.config["freeze_normalizer"]:
        for normalizer in normalizers_of(agent).values():
            normalizer.is_frozen = True
    move_module(agent, device)
    return agent


def _complete_provenance(job: Job, facts: State, dataset: DatasetSource) -> None:
    """Add what is known of the parts to the record. Refuse to continue another method's run."""
    record, resume = job.provenance, job.folder.resume
    record |= facts | {"passed": stored(job.router.passed)}
    record |= dataset.describe(
        resume.state["provenance"] if resume else {}, job.config["resume_ignore"]
    )
    dataset.dataset = None  # the parts keep what they need of it
    if resume:
        saved = resume.state["provenance"]
        if "code" not in job.config["resume_ignore"]:
            provenance.refuse_other_method(job.folder.path, saved, record)
        record["earlier"] = provenance.history(saved, record, job.progress.frames)
    report_unused(job.router, record["unused"], is_new=not resume)


def _load_checkpoint(job: Job, run: Run) -> None:
    """Continue the folder's own checkpoint if it has one, and else start from any `load_path`."""
    router, config = job.router, job.config
    if job.folder.resume:
        router.call("load_checkpoint", run=run, path=job.folder.resume.path)
        job.folder.set_aside_damaged()
        notify(f"continuing {run.log_dir} from {run.frames:,} frames.")
    elif config["load_path"]:
        source = router.checkpoints.find_source(config)
        router.call("load_checkpoint", run=run, path=source.path)
        list_differences(source.state, router, run.envs.identity)
    router.checkpoints.clear()
