"""The plumbing between the trainer's environment hooks, tasks and pools."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from briskrl.app.code import describe_environment
from briskrl.app.hooks import is_overridden, parameters, signatures
from briskrl.app.room import room_for
from briskrl.app.routing import Config, HookCall, Router
from briskrl.curricula.builtin import adaptive, staged
from briskrl.curricula.saving import saved_tasks
from briskrl.curricula.source import TaskSource
from briskrl.curricula.tasks import Task, key_of
from briskrl.definitions import is_built_in
from briskrl.envs.adapters import adapt
from briskrl.envs.contract import BuildFailure, EnvFailure, Envs
from briskrl.envs.games.env import GameOptions
from briskrl.envs.given import GivenEnv
from briskrl.envs.make import EnvFactory, EnvRecipe
from briskrl.envs.objectives import objective_names
from briskrl.envs.pool import Pool
from briskrl.envs.registry import is_registered, resolve_env
from briskrl.envs.variants import Variant
from briskrl.envs.vectorize import Vectorization, vectorize
from briskrl.errors import UserError, notify
from briskrl.games.opponents import Opponents
from briskrl.games.parts import find_policies
from briskrl.imports import named_by
from briskrl.memory import require_memory
from briskrl.migrations import OWN
from briskrl.networks.encoders import images_for
from briskrl.policies import Policies
from briskrl.seeding import derive_seed, separate_randomness
from briskrl.spaces.layout import Encoding
from briskrl.storage.checkpoints import Checkpoint

_LEAST_BYTES_PER_FRAME = 32
_SIMULATION_SECONDS = 2e-5  # of a search, in a quick game
_HOOKS_THAT_SEE_EPISODES = (
    *("build_infos_aggregator", "initialize_curriculum", "build_failure_buffer", "build_sampler"),
    *("evaluate", "report", "save_checkpoint"),
)


def step_infos(config: Config) -> list[str]:
    """Return the keys that the user has listed, and those that other settings need."""
    objectives = objective_names(config["reward_weights"] or ())
    costs = (key.removeprefix("-") for key in config["constraints"] or ())
    return list(dict.fromkeys([*config["step_infos"], *costs, *objectives]))


def encoding(router: Router, evaluating: bool = False) -> Encoding:
    # Only the user's own code can read an array in an info.
    is_read = any(is_overridden(router.owner, hook) for hook in _HOOKS_THAT_SEE_EPISODES)
    config = router.config
    return router.build(
        Encoding,
        room=room_for(router, evaluating),
        step_infos=step_infos(config),
        keeps_goal_infos=config["replay_buffer_hindsight"] and config["replay_buffer_check_goals"],
        images=images_for(router.arguments("build_agent")["encoder"]),
        keeps_large_infos=is_read
        or router.has_callbacks
        or not is_built_in(router.schema.algorithm),
    )


def vectorized(
    router: Router, evaluating: bool, task: object, seed: int, num_envs: int, num_workers: int | str
) -> Envs:
    search = router.method.search()
    how = router.build(
        Vectorization,
        num_envs=num_envs,
        num_workers=num_workers,
        worker_side_steps=_guess_worker_side_steps(router.config),
        acting_seconds=_SIMULATION_SECONDS * search.simulations if search else 0.0,
    )
    if evaluating:
        how = router.build(how.for_evaluation)
    factory = task_variant(router, task, evaluating, num_envs=how.num_envs)
    return vectorize(factory, derive_seed(seed, evaluating), encoding(router, evaluating), how)


def _guess_worker_side_steps(config: Config) -> int:
    """Return a rollout's steps if workers can probably act, else 0. A wrong guess costs time."""
    is_fused = _allows_fused_backend(config) and config["device"] in ("auto", "cpu")
    return config["rollout_steps"] if is_fused and config["sampler"] == "lockstep" else 0


def start_curriculum(router: Router, checkpoint: Checkpoint | None) -> TaskSource:
    saved = checkpoint.state["curriculum"] if checkpoint else None
    state, tasks = saved["state"] if saved else {}, None
    if checkpoint and saved:
        given = [*router.config["curriculum_tasks"]]
        tasks = saved_tasks(saved, given, checkpoint.path, router.config["trust_code"])
    generator = router.call("initialize_curriculum", curriculum_state=state)
    is_ours = getattr(generator, "gi_code", None) in (staged.__code__, adaptive.__code__)
    listed = router.config["curriculum_tasks"] if is_ours else []
    return TaskSource(generator, state, listed, tasks)


def task_variant(
    router: Router,
    given: object,
    evaluating: bool,
    render_mode: str | None = None,
    num_envs: int = 1,
) -> Variant:
    """Return what builds a task's environment, in this process or in a worker."""
    task = given if isinstance(given, Task) else Task.read(given)
    arguments = router.arguments("make_env")
    # A task's own arguments win over both the training's and the evaluation's.
    kwargs = arguments["env_kwargs"] | (arguments["eval_env_kwargs"] if evaluating else {})
    context = {
        "env": task.env or arguments["env"],
        "env_kwargs": kwargs | dict(task.env_kwargs),
        "eval_env_kwargs": {},
        "evaluating": evaluating,
        "curriculum_setting": task.setting,
        "render_mode": render_mode,
        "num_envs": num_envs,
    }
    named = parameters(router.owner, "make_env")
    takes_setting = "curriculum_setting" in named
    build: EnvFactory
    if is_overridden(router.owner, "make_env"):
        config = {
            key: x for key, x in arguments.items() if key.removeprefix(OWN) in named or key in named
        }
        build = HookCall(router.owner, "make_env", config, context, router.taken)
    else:  # what the hook would do, without the hook: a worker then need not import torch
        build = EnvRecipe(**named_by(EnvRecipe, arguments | context))
        router.taken |= named.keys()
    # A setting stays in force once given, so tasks without one need an environment of their own.
    setting = task.setting if takes_setting else task.setting is None
    key = key_of([task.env, task.env_kwargs, setting])
    is_fresh = router.config["fresh_instances"]
    game_options = router.build(
        GameOptions,
        from_spaces=router.config["multi_agent_from_spaces"],
        shows_state=router.config["multi_agent_central_critic"],
        max_episode_steps=arguments["max_episode_steps"],
        is_borrowed=isinstance(context["env"], GivenEnv),
    )
    weights = router.config["reward_weights"]
    return Variant(
        build, key, task.options, task.setting, takes_setting, is_fresh, game_options, weights
    )


def task_definer(router: Router, envs: Envs, evaluating: bool) -> Callable[[int, Task], None]:
    def define(number: int, task: Task) -> None:
        try:
            with separate_randomness(number):
                envs.define_task(number, task_variant(router, task, evaluating))
        except EnvFailure as failure:
            failure.where = f" (for the task { ({k: v for k, v in vars(task).items() if v}) })"
            raise

    return define


def make_envs(router: Router, closing: ExitStack, task: object, evaluating: bool) -> Envs:
    """Build the environments of a task, or only one if no second can be and none was asked for."""
    config = router.config
    frames = config["num_envs"] * config["rollout_steps"]
    require_memory(frames * _LEAST_BYTES_PER_FRAME, "A rollout", "num_envs or rollout_steps")
    try:
        envs = _make(router, task, evaluating)
    except BuildFailure as failure:
        if failure.envs[0] == 0 or user_code_receives(router, "rank"):
            raise
        key = "eval_num_envs" if evaluating else "num_envs"
        if key in router.given and config[key] != "auto":
            failure.cause += f"\nThe first could be built. If there can be only one, set {key}=1."
            raise
        notify(f"a second environment cannot be built ({last_line(failure)}), so there is one.")
        envs = _make(router.replace(num_envs=1), task, evaluating)
    if not (isinstance(config["env"], GivenEnv) and config["env"].is_batched):
        closing.callback(envs.close)
    if envs.device:
        envs.origin = describe_environment(router)
    return envs


def _make(router: Router, task: object, evaluating: bool) -> Envs:
    seed, setting = derive_seed(router.config["seed"], evaluating), Task.read(task).setting
    with separate_randomness(seed):
        built = router.call(
            "make_vec_envs", evaluating=evaluating, task=task, curriculum_setting=setting
        )
        envs = adapt(built, encoding(router, evaluating), seed)
    for key in ("reward_weights", "multi_agent_from_spaces"):
        if router.config[key] and not isinstance(envs, Pool):
            raise UserError(
                f"{router.schema.name_of(key)} needs single environments and vec_env=builtin, and"
                f" this is a {envs.description}."
            )
    return envs


def user_code_receives(router: Router, name: str) -> bool:
    """Whether the user's code builds by `rank` or `evaluating`, and so may be at fault."""
    if is_overridden(router.owner, "make_vec_envs"):
        return True
    if any(name in each.parameters for each in signatures(router.owner, "make_env")[:-1]):
        return True
    if is_overridden(router.owner, "make_env") and "env" not in router.taken:
        return False
    builder = resolve_env(router.config["env"])
    return not is_registered(builder) and bool(named_by(builder, {name: None}))


def last_line(error: Exception) -> str:
    """Return the last line of its message, or of the traceback of an environment that failed."""
    text = error.cause if isinstance(error, EnvFailure) else str(error)
    return text.strip().splitlines()[-1]


def make_eval_envs(router: Router, closing: ExitStack, source: TaskSource, training: Envs) -> Envs:
    """Build evaluation's environments. Return training's if no others are possible or wanted."""
    config = router.config
    obstacles = {
        "A curriculum": source.is_active,
        "sampler=async": config["sampler"] == "async",
        **{key: config[key] for key in ("eval_env_kwargs", "eval_suites", "render_eval")},
    }
    obstacle = next((name for name, is_used in obstacles.items() if is_used), None)
    is_given = isinstance(config["env"], GivenEnv) and "env" in router.taken
    if is_given or config["eval_num_envs"] == 0:
        if obstacle:
            remedy = "give env=lambda: MyEnv()" if is_given else "leave eval_num_envs=0 out"
            raise UserError(f"{obstacle} needs more than one object: {remedy}.")
        return training
    if training.is_alone and not obstacle and config["eval_num_envs"] == "auto":
        return training
    try:
        envs = make_envs(router, closing, source.final, evaluating=True)
    except EnvFailure as failure:  # it may take its one connection only in `reset`
        if (
            obstacle
            or config["eval_num_envs"] != "auto"
            or user_code_receives(router, "evaluating")
        ):
            raise
        notify(f"no environment can be built for evaluation ({last_line(failure)}).")
        return training
    if isinstance(envs, Pool) and isinstance(training, Pool):
        envs.crew.restarts = training.crew.restarts.take_over(envs.crew.restarts)
    if envs.layout.signature() != training.layout.signature():
        raise UserError(
            f"Evaluation has {envs.layout.signature()}, but training has"
            f" {training.layout.signature()}. One network cannot serve both."
        )
    return envs


def _allows_fused_backend(config: Config) -> bool:
    """Whether the config leaves it possible. The device and the network may still rule it out."""
    return config["backend"] != "torch" and not (config["bf16"] or config["compile"])


def policies_of(router: Router, envs: Envs, resume: Checkpoint | None = None) -> Policies:
    trust = {"trust_code": True} if router.config["trust_code"] else {}
    load = partial(router.owner.load_policy, **trust)  # type: ignore[attr-defined]
    opponents = Opponents(load, earlier=resume.state["opponents"] if resume else {})
    searches = router.method.search() is not None
    return find_policies(envs, router.config, encoding(router), searches, opponents)
