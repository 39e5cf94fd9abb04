"""The plumbing around the trainer's builder hooks."""

from itertools import pairwise
from typing import Any

import torch

from briskrl.app import resources
from briskrl.app.environments import task_definer
from briskrl.app.evaluators import BackgroundEvaluator, Evaluator
from briskrl.app.outputs import open_outputs
from briskrl.app.routing import Router
from briskrl.app.run import Run
from briskrl.app.steering import Steering
from briskrl.curricula.buffer_file import load_buffer
from briskrl.envs.contract import Envs
from briskrl.envs.pool import Pool
from briskrl.errors import UserError, notify
from briskrl.networks.layers import widths
from briskrl.reporting.terminal import TerminalLogger
from briskrl.sampling.alternating import AlternatingSampler
from briskrl.sampling.apart import ApartSampler
from briskrl.sampling.asynchronous.sampler import ActorSettings, AsyncSampler
from briskrl.sampling.episodes import EpisodeScheduler, SuccessCriterion
from briskrl.sampling.lockstep import LockstepSampler
from briskrl.sampling.warm_up import warm_up
from briskrl.seeding import derive_seed, separate_randomness
from briskrl.spaces.layout import Layout
from briskrl.storage.folder import STEER
from briskrl.storage.weights import OptimizerState, load_agent

_BYTES_PER_PARAMETER = 16  # the weight, its gradient and Adam's two moments


def claim_device(run: Run, router: Router, envs: Envs, minibatch_size: int) -> torch.device:
    """Choose the device, and set the threads and the global generators for the rest of the run."""
    config, observations = router.arguments("build_agent"), envs.layout.observations
    inputs = observations.vector_size + observations.one_hot_size
    layers = [
        before * after
        for size in (config["hidden_size"], config["critic_hidden_size"] or config["hidden_size"])
        for before, after in pairwise([inputs, *widths(size, config["num_layers"])])
    ]
    if config["recurrent"]:
        layers += [4 * config["recurrent_size"] * (inputs + config["recurrent_size"])] * 2
    is_large = observations.images or config["encoder"] not in ("auto", "mlp")
    work = float("inf") if is_large else minibatch_size * max(layers, default=0)
    device = resources.choose_device(config["device"], work)
    resources.require_memory(sum(layers) * _BYTES_PER_PARAMETER, "The network", "its sizes", device)
    run.resources.enter_context(router.build(resources.computing, work=work))
    run.resources.enter_context(separate_randomness(derive_seed(config["seed"], "run")))
    return device


def build_agent(router: Router, envs: Any, device: torch.device) -> Any:
    agent = router.call("build_agent", envs=envs, device=device)
    if not (isinstance(agent, torch.nn.Module) and hasattr(agent, "layout")):
        raise UserError(
            f"build_agent must return an Agent, not a {type(agent).__name__}. To use a module of"
            " your own, return super().build_agent(encoder=module), or subclass agents.Agent."
        )
    return agent.to(device)


def rebuild_agent(router: Router, state: dict[str, Any]) -> Any:
    """Build a checkpoint's agent from its own record of the spaces."""
    device = resources.choose_device(router.config["device"], work=0)
    with separate_randomness(0):
        agent = build_agent(router, Layout.from_state_dict(state["layout"]), device)
    load_agent(agent, state)
    return agent


def require_room(storage: Any, device: torch.device) -> None:
    """Refuse storage, given on the meta device, that the real device cannot hold."""
    held = [*vars(storage).values(), *storage.observations.values()]
    size = sum(each.nbytes for each in held if isinstance(each, torch.Tensor))
    resources.require_memory(size, "A rollout", "num_envs or rollout_steps", device)


def load_and_start(run: Run, router: Router) -> None:
    """Build the sampler, load any checkpoint, open the loggers, and begin the episodes."""
    config, envs = router.config, run.envs
    seeded = config["seed_episodes"]
    if seeded == "auto":
        seeded = envs.seeds_each and not envs.seeding_is_costly
    if (seeded or config["stagger_steps"]) and not envs.seeds_each:
        key = "seed_episodes=true" if seeded else "stagger_steps"
        raise UserError(
            f"{key} needs single environments, and {envs.description} resets by itself."
        )
    dealer = EpisodeScheduler(config["seed"], run.rank, envs.num_envs, seeded)
    judge = router.build(SuccessCriterion)
    parts: Any = envs, run.rollouts, dealer, judge, config["stagger_steps"]
    if config["sampler"] == "async":
        run.sampler = AsyncSampler(*parts, agent=run.agent, settings=router.build(ActorSettings))
        run.resources.callback(run.sampler.close)
    elif config["sampler"] == "alternating":
        run.sampler = AlternatingSampler(*parts)
    else:
        can_run_apart = isinstance(envs, Pool) and envs.can_run_apart
        run.sampler = (ApartSampler if can_run_apart else LockstepSampler)(*parts)
    run.evaluator = (BackgroundEvaluator if config["sampler"] == "async" else Evaluator)(
        run, router
    )
    run.ppo.group = run.group
    run.director.attach(run.sampler, task_definer(router, envs, evaluating=False))
    _attach_buffer(run, router)
    run.infos, run.eval_infos = (router.call("build_infos_aggregator") for _ in range(2))
    parts = {"sampler": run.sampler, "ppo": run.ppo, "schedules": run.schedules, "infos": run.infos}
    run.parts |= {name: part for name, part in parts.items() if hasattr(part, "state_dict")}
    run.parts["curriculum"] = run.director
    run.parts["optimizer"] = OptimizerState(run.optimizer, run.agent)

    if run.folder.resume:
        router.call("load_checkpoint", run=run, path=run.folder.resume[0])
        run.folder.set_aside_damaged()
        notify(f"continuing {run.log_dir} from {run.frames:,} frames.")
    elif config["load_path"]:
        router.call(
            "load_checkpoint",
            run=run,
            path=router.checkpoints.find(config["load_path"], config["vec_normalize_path"])[0],
        )
    open_outputs(run, router)
    run.steering = Steering(run.log_dir / STEER, run.schedules.configured)
    run.start()
    normalizer = run.agent.obs_normalizer
    if normalizer and not normalizer.count:
        warm_up(normalizer, envs, dealer)
    run.group.broadcast_weights(run.agent)
    run.sampler.start()


def announce(run: Run, router: Router, reason: str) -> None:
    """Say how the run computes. This is the last thing before its first step."""
    envs, threads = run.envs, run.backend.threads
    if left_out := envs.layout.observations.left_out:
        notify(f"left out of the observation, as it cannot be encoded: {', '.join(left_out)}.")
    name = {"torch": "torch, in PyTorch", "fused": "fused"}[run.backend.name]
    notify(
        f"backend {name} ({reason}); {run.rollouts.device}, {threads} thread{'s' * (threads > 1)}."
    )
    notify(
        f"{envs.num_envs} x {run.settings['env']} in {envs.description}; writing to {run.log_dir}"
    )
    if run.group.size > 1:
        notify(f"that is on each of {run.group.size} ranks.")
    if not run.rank:
        run.loggers.append(TerminalLogger(run.frames, router.config["num_frames"]))
    run.restore_generators()


def _attach_buffer(run: Run, router: Router) -> None:
    dealer = run.sampler.dealer
    buffer = run.director.buffer = dealer.buffer = router.call("build_failure_buffer")
    if buffer and not dealer.seeded:
        raise UserError(
            "The failure buffer replays an episode by its seed, and these episodes are not seeded"
            " one by one. Set seed_episodes=true, with single environments."
        )
    if buffer and (path := router.config["failure_buffer_load_path"]) and not run.resumed:
        load_buffer(path, buffer, run.director.table)
