"""`mode=check`: examine an environment, and say what would go wrong in training."""

import io
import re
import tempfile
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path

import gymnasium
from gymnasium.utils.env_checker import check_env

from briskrl.app import findings
from briskrl.app.environments import (
    last_line,
    make_envs,
    policies_of,
    start_curriculum,
    user_code_receives,
)
from briskrl.app.findings import Finding, Sample
from briskrl.app.ranks import NO_OUTPUTS
from briskrl.app.routing import Router
from briskrl.envs.contract import Envs
from briskrl.envs.given import GivenEnv
from briskrl.envs.identity import about_normalizers
from briskrl.envs.pool import Pool
from briskrl.envs.probing import Behaviour, probe, trace
from briskrl.envs.wrapping import layers
from briskrl.errors import (
    UserError,
    counted,
    forget_notices,
    notices_so_far,
    quietly,
    warnings_so_far,
)
from briskrl.games.lineup import Lineup
from briskrl.games.parts import GamePolicies
from briskrl.spaces.sets import TooManyElements
from briskrl.storage.folder import METRICS, Summary, read_rows

_TRIAL_SECONDS = 0.5  # of stepping, in each rollout of the trial run
_ONE_ENV = {"num_envs": 1, "num_workers": 0, "sampler": "lockstep", "vec_env": "builtin"}
_ONE_ENV |= {"env_timeout": None, "worker_restarts": 0, "cluster": None}
# Warnings of Gymnasium's checker that do not apply here, or that have a finding of their own.
_IGNORED_ADVICE = (
    "infinity|symmetric and normalized|deprecated|out of date|not within the observation"
    "|The reward returned by"
)


def check(router: Router) -> Summary:
    """Print the findings. Raise if training would fail."""
    forget_notices()
    found: list[Finding] = []
    try:
        with quietly(), redirect_stdout(io.StringIO()):
            found += _examine(router)  # what it has yielded stays, if it raises
    except UserError as error:
        if isinstance(error, TooManyElements) and error.wanted:
            raise  # the check begins again, with more room
        found.append(Finding("error", "training", str(error)))
    for level, topic, text in found:
        lines = [line for each in text.splitlines() for line in textwrap.wrap(each, 76)]
        print(f"{level:8}{topic + ':':16}" + f"\n{'':24}".join(lines))
    if errors := [each.text for each in found if each.level == "error"]:
        raise UserError(f"Training would fail, or be wrong. {errors[0]}")
    count = sum(each.level == "warning" for each in found)
    print(f"It trains, with {counted(count, 'warning')}.")
    return {
        "status": "finished",
        "warnings": count,
        "findings": [f"{x.level} {x.topic}: {x.text}" for x in found],
    }


def _examine(router: Router) -> Iterator[Finding]:
    config, task = router.config, start_curriculum(router, None).first
    one_env = router.replace(**_ONE_ENV)
    # Two instances of one rank may share a port, and training would never build such a pair.
    is_ranked = config["num_envs"] > 1 and user_code_receives(router, "rank")
    with ExitStack() as closing:
        first = one_env.replace(num_envs=2) if is_ranked else one_env
        envs = make_envs(first, closing, task, evaluating=False)
        layout, identity = envs.layout, envs.identity
        yield Finding(
            "ok", "environment", " under ".join([identity.name, *identity.wrappers]) + "."
        )
        is_scaled = layout.actions.is_scaled(config["scale_actions"])
        sample = Sample.play(envs, layout.actions.units if is_scaled else 1.0)
        if isinstance(policies := policies_of(one_env, envs), GamePolicies):
            yield from _about_game(policies.lineup)
        else:
            yield from findings.about_observations(layout, sample, config)
            yield from (Finding("warning", "values", text) for text in warnings_so_far())
            yield from findings.about_rewards(sample, config)
            yield from findings.about_actions(layout, config)
        yield from (Finding("warning", "wrappers", text) for text in about_normalizers(identity))
        yield findings.about_episodes(sample)

        second, can_rebuild = None, True
        if envs.seeds_each and not (is_ranked or isinstance(config["env"], GivenEnv)):
            try:
                second = make_envs(one_env, closing, task, evaluating=False)
            except UserError as error:
                yield _about_one_instance(error)
                can_rebuild = False
        neighbour = (second, 0) if second else (envs, 1) if envs.num_envs > 1 else None
        behaviour = probe(envs, neighbour) if envs.seeds_each else Behaviour()
        if neighbour and envs.seeds_each:
            yield _about_instances(behaviour, config["num_envs"])
        yield _about_resuming(envs, second, behaviour, config["seed_episodes"])
        if isinstance(envs, Pool) and envs.first_env is not None and not identity.is_game:
            yield from _by_gymnasium(layers(envs.first_env)[-1])

    if envs.seeds_each and not isinstance(config["env"], GivenEnv):
        yield _about_workers(one_env, task)
    if envs.is_alone and not isinstance(config["env"], GivenEnv):
        text = f"a step takes {_duration(sample.step_seconds)}. A trial run would need a second."
        yield Finding("note", "speed", text)
    elif can_rebuild or _can_build(one_env, task):
        yield from _trial_run(router, sample.step_seconds, envs.num_envs)
    elif config["num_envs"] > 1:
        yield Finding("error", "instances", "a process can build only one. Set num_envs=1.")
    else:
        yield Finding("note", "speed", f"a step takes {_duration(sample.step_seconds)}.")


def _about_game(lineup: Lineup) -> Iterator[Finding]:
    traits = lineup.traits
    turns = "take turns" if traits.record.is_turn_based else "act at once"
    aims = "are opposed" if traits.is_competitive else "do not seem to be opposed"
    masks = "with" if traits.offers_masks else "without"
    count = counted(len(traits.record.agents), "agent")
    yield Finding("ok", "game", f"{count}, who {turns} and {aims}, {masks} masks.")
    for name, seats in lineup.policies.items():
        text = f"{name} plays {', '.join(seats.agents)}: {seats.layout.signature()}."
        yield Finding("ok", "policy", text)


def _can_build(router: Router, task: object) -> bool:
    try:
        with ExitStack() as closing:
            make_envs(router, closing, task, evaluating=False)
    except UserError:
        return False
    return True


def _about_one_instance(error: UserError) -> Finding:
    return Finding(
        "warning",
        "instances",
        f"a second cannot be built ({last_line(error)}). Set num_envs=1; evaluation shares it.",
    )


def _about_instances(behaviour: Behaviour, num_envs: int) -> Finding:
    if not behaviour.shares_world:
        return Finding("ok", "instances", "a second can be built.")
    text = "resetting a second disturbs the first, as if they drove one world. Set num_envs=1."
    return Finding("error" if num_envs > 1 else "note", "instances", text)


def _about_resuming(
    envs: Envs, fresh: Envs | None, behaviour: Behaviour, seed_episodes: bool | str
) -> Finding:
    def inexact(why: str) -> Finding:
        return Finding("warning", "resume", f"not exact: {why}")

    if envs.device and envs.device.type == "cpu":
        return Finding("note", "resume", "exact only if the environment is on the tape.")
    if not envs.seeds_each:
        return inexact("a vector environment starts fresh episodes. Give single environments.")
    if seed_episodes is False or (seed_episodes == "auto" and envs.seeding_is_costly):
        return inexact("its episodes are not seeded one by one. Set seed_episodes=true.")
    if behaviour.draws_globally:
        return inexact("it draws from a global generator. Use self.np_random.")
    if envs.identity.normalizers:
        return inexact(f"the statistics of {envs.identity.normalizers[0]} are not saved.")
    if behaviour.has_whole_state:
        return Finding("ok", "resume", "exact: its state, a seed and actions repeat an episode.")
    if not behaviour.repeats:
        return inexact(
            "a seed and actions do not repeat an episode. Draw only from self.np_random, and offer"
            " what lasts between episodes by state_dict and load_state_dict; or, if that is only"
            " residue, set fresh_instances=true."
        )
    if fresh is not None and not behaviour.shares_world:
        used = trace(envs, 1000, seconds=0.5)
        if trace(fresh, len(used) - 1) != used:
            return inexact(
                "two instances play one seed differently. Draw only from self.np_random."
            )
    return Finding("ok", "resume", "exact: a seed and actions repeat an episode.")


def _by_gymnasium(env: object) -> Iterator[Finding]:
    if not isinstance(env, gymnasium.Env):
        yield Finding("note", "Gymnasium", "its checker cannot read gym's interface, which trains.")
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check_env(env, skip_render_check=True, skip_close_check=True)
            texts = []
        except Exception as error:
            texts = [f"its checker, which ignores masks, met {error!r}"]
    texts += [re.sub(r"\x1b\[\d+m|WARN: ", "", str(each.message)) for each in caught]
    texts = [text for text in dict.fromkeys(texts) if not re.search(_IGNORED_ADVICE, text)]
    yield from (Finding("note", "Gymnasium", textwrap.shorten(text, 300)) for text in texts[:3])
    if not texts:
        yield Finding("ok", "Gymnasium", "its own checker has no complaint.")


def _about_workers(router: Router, task: object) -> Finding:
    try:
        with ExitStack() as closing:
            trace(make_envs(router.replace(num_workers=1), closing, task, evaluating=False), 1)
    except (UserError, RuntimeError) as error:
        cause = last_line(error)
        return Finding("warning", "workers", f"none can run it ({cause}). Set num_workers=0.")
    return Finding("ok", "workers", "one can run it.")


def _trial_run(router: Router, step_seconds: float, batch: int) -> Iterator[Finding]:
    """Train for two rounds, with the user's settings, but shorter rollouts if steps are slow."""
    config = router.config
    count, steps = max(batch, config["num_envs"]), config["rollout_steps"]
    changes: dict[str, object] = {"mode": "train", "log_interval": 1, "stop_at": None}
    changes |= NO_OUTPUTS
    changes |= {"eval_steps": 2, "eval_episodes": min(2, config["eval_episodes"]), "callbacks": []}
    if (affordable := max(2, int(_TRIAL_SECONDS / (step_seconds * count)))) < steps:
        steps = affordable
        size = min(config["minibatch_size"] or 64, steps * batch)
        changes |= {"rollout_steps": steps, "minibatch_size": size, "num_minibatches": None}
    own, least = router.method.trial(count, affordable * count)
    changes, frames = changes | own, max(2 * steps * count, least)
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        router.replace(**changes, num_frames=frames, log_dir=Path(folder)).call("run")
        rows = [row for row in read_rows(Path(folder) / METRICS) if "time/update" in row]
    first, last = ({"frames": 0}, rows[0]) if len(rows) == 1 else (rows[0], rows[-1])
    seconds = sum(last[key] - first.get(key, 0) for key in ("time/collect", "time/update"))
    rate = (last["frames"] - first["frames"]) / seconds
    for text in notices_so_far():
        if found := re.match("the environment (is on the tape|runs in PyTorch)", text):
            yield Finding("ok" if "tape" in found[1] else "note", "tape", text)
    yield Finding(
        "ok",
        "speed",
        f"a step takes {_duration(step_seconds)}. A short trial run trained at about"
        f" {float(f'{rate:.2g}'):,g} frames a second. In a long one, workers may add to that.",
    )


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} microseconds" if seconds < 1e-3 else f"{seconds * 1e3:.3g} ms"
