"""Features say what they need, parts say what they lack, and one function refuses the rest."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from briskrl.app.routing import Config
from briskrl.curricula.replay import LevelBuffer
from briskrl.curricula.tasks import Task
from briskrl.envs.contract import Envs
from briskrl.errors import UserError
from briskrl.interfaces import MobileActor
from briskrl.learner import Learner


class Capability(Enum):
    # Of the environments
    SINGLE_ENVS = auto()
    SINGLE_EVAL_ENVS = auto()
    SEEDED_EPISODES = auto()
    STAGGERING = auto()
    WORKERS = auto()
    TWO_HALVES = auto()
    ONE_AGENT = auto()
    # Of the learner
    LAG_CORRECTION = auto()
    RANKS = auto()
    ADVANTAGES = auto()
    ENTROPY_COEF = auto()
    CLIP_PARAM = auto()
    # Of its backend
    FUSED = auto()
    PORTABLE_ACTOR = auto()
    BUILT_IN_ACTOR = auto()


class Need(NamedTuple):
    feature: str  # as the user would name it
    capability: Capability


Shortfalls = dict[Capability, str]  # each with the rest of a sentence that starts with the feature


def refuse_incompatible(needs: Iterable[Need], shortfalls: Mapping[Capability, str]) -> None:
    for feature, capability in needs:
        if capability in shortfalls:
            raise UserError(f"{feature} {shortfalls[capability]}")


def needs_of(
    config: Config, has_curriculum: bool, buffer: LevelBuffer | None, ranks: int
) -> list[Need]:
    """Return what the features in use need."""
    has_tasks = any(Task.read(suite) != Task() for suite in config["eval_suites"].values())
    is_async, is_training = config["sampler"] == "async", config["mode"] == "train"
    table = [
        (has_curriculum, "A curriculum", Capability.SINGLE_ENVS),
        (config["mode"] == "record", "mode=record", Capability.ONE_AGENT),
        (config["eval_seeds"], "eval_seeds", Capability.SINGLE_EVAL_ENVS),
        (has_tasks, "eval_suites", Capability.SINGLE_EVAL_ENVS),
        (config["render_eval"], "render_eval", Capability.SINGLE_EVAL_ENVS),
    ]
    if not is_training:
        table.append((config["render"], "render", Capability.SINGLE_EVAL_ENVS))
    else:
        table += [
            (config["seed_episodes"] is True, "seed_episodes=true", Capability.SINGLE_ENVS),
            (config["stagger_steps"], "stagger_steps", Capability.STAGGERING),
            (config["render"], "render", Capability.SEEDED_EPISODES),
            (buffer is not None, "The failure buffer", Capability.SEEDED_EPISODES),
            (buffer is not None and buffer.needs_scores, "Level replay", Capability.ADVANTAGES),
            (config["sampler"] != "lockstep", f"sampler={config['sampler']}", Capability.ONE_AGENT),
            (config["stagger_steps"], "stagger_steps", Capability.ONE_AGENT),
            (buffer is not None and buffer.needs_scores, "Level replay", Capability.ONE_AGENT),
            (config["schedule_actor_ramp"], "schedule.actor_ramp", Capability.ONE_AGENT),
            (config["sampler"] == "alternating", "sampler=alternating", Capability.TWO_HALVES),
            (is_async, "sampler=async", Capability.WORKERS),
            (is_async, "sampler=async", Capability.LAG_CORRECTION),
            (is_async, "sampler=async", Capability.BUILT_IN_ACTOR),
            (
                is_async and config["actors_inference"] == "workers",
                "actors.inference=workers",
                Capability.PORTABLE_ACTOR,
            ),
            (ranks > 1, "torchrun", Capability.RANKS),
            (config["backend"] == "fused", "backend=fused", Capability.FUSED),
            (
                config["schedule_entropy_coef"] != "constant",
                "schedule.entropy_coef",
                Capability.ENTROPY_COEF,
            ),
            (
                config["schedule_clip_param"] != "constant",
                "schedule.clip_param",
                Capability.CLIP_PARAM,
            ),
        ]
    return [Need(feature, capability) for is_used, feature, capability in table if is_used]


def shortfalls_of_envs(envs: Envs, eval_envs: Envs | None, seeded: bool) -> Shortfalls:
    def not_single(batched: Envs) -> str:
        return f"needs single environments, and {batched.description} resets by itself."

    shortfalls = {}
    if envs.identity.is_game:
        shortfalls[Capability.ONE_AGENT] = f"is for one agent, and {envs.identity.name} is a game."
    if not envs.seeds_each:
        shortfalls[Capability.SINGLE_ENVS] = not_single(envs)
    if not envs.seeds_each and envs.step_counters is None:
        shortfalls[Capability.STAGGERING] = (
            "needs single environments, or a simulator that ends episodes by its"
            f" episode_length_buf. {envs.description} is neither, so set stagger_steps=0."
        )
    if eval_envs is not None and not eval_envs.seeds_each:
        shortfalls[Capability.SINGLE_EVAL_ENVS] = not_single(eval_envs)
    if not seeded:
        shortfalls[Capability.SEEDED_EPISODES] = (
            "plays an episode again from its seed, and these episodes are not seeded one by one."
            " Set seed_episodes=true, with single environments."
        )
    if not envs.are_all_in_workers:
        shortfalls[Capability.WORKERS] = (
            f"needs workers, but the environments are in {envs.description}. Give single"
            " environments, vec_env=builtin, and a num_workers other than 0."
        )
    if not envs.can_alternate:
        shortfalls[Capability.TWO_HALVES] = (
            "needs single environments and an even num_workers, of at least 2 and at most num_envs."
        )
    return shortfalls


def shortfalls_of_learner(learner: Learner) -> Shortfalls:
    name, hyperparameters = type(learner).__name__, learner.hyperparameters()
    shortfalls = {}
    for capability, flag in (
        (Capability.LAG_CORRECTION, "corrects_lag"),
        (Capability.RANKS, "averages_over_ranks"),
        (Capability.ADVANTAGES, "computes_advantages"),
    ):
        if not getattr(learner, flag):
            does = flag.replace("_", " ")
            shortfalls[capability] = f"needs a learner that {does}, and {name}.{flag} is false."
    for capability in (Capability.ENTROPY_COEF, Capability.CLIP_PARAM):
        if capability.name.lower() not in hyperparameters:
            known = ", ".join(hyperparameters)
            shortfalls[capability] = f"has nothing to set: {name}'s hyperparameters are {known}."
    return shortfalls


def shortfalls_of_backend(learner: Learner) -> Shortfalls:
    info, shortfalls = learner.backend_info, {}
    if info.name != "fused":
        shortfalls[Capability.FUSED] = f"is not possible: {info.reason}. Use backend=auto."
    if not (isinstance(learner.actor, MobileActor) and learner.actor.is_portable):
        shortfalls[Capability.PORTABLE_ACTOR] = (
            f"needs the fused backend, with an actor that is wholly on the tape ({info.reason})."
        )
    if not type(learner.actor).__module__.startswith("briskrl."):
        name = type(learner.actor).__name__
        shortfalls[Capability.BUILT_IN_ACTOR] = (
            f"acts with the agent, and would pass over your {name}."
        )
    return shortfalls
