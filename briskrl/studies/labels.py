"""Tell each run's task from its method, and name both by only what differs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

from briskrl.app.schema import OPTIONS
from briskrl.curricula.tasks import Task
from briskrl.fingerprints import BUILT_IN_CODE, REGISTRATION, digest
from briskrl.settings.layers import leaves
from briskrl.settings.presets import choices_of, read_preset
from briskrl.studies.results import Result

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
_TASK_KEYS = ("env", "env_kwargs", "eval_env_kwargs", "max_episode_steps")
_INERT = {each.name for each in OPTIONS.values() if each.inert}
_NAMES = ("seed", "name", "group", "log_dir", "config_file")  # even where a grid varies them
_TRAINER, _UNSET = "trainer", "unset"


class Label(NamedTuple):
    task: str
    method: str


def label_results(results: Sequence[Result]) -> dict[Result, Label]:
    tasks = _name_tasks(results)
    methods = _name_methods(results, tasks)
    codes = _name_code(results, tasks, methods)
    return {
        each: Label(tasks[each], f"{methods[each]} {codes[each]}".strip() or "all runs")
        for each in results
    }


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for each in items:
        groups[key(each)].append(each)
    return dict(groups)


def _task_of(result: Result) -> dict[str, str]:
    """Return what evaluation plays. With a curriculum, that is its last task."""
    settings = result.settings
    found = {k: x for k, x in settings.items() if k.partition(".")[0] in _TASK_KEYS}
    if settings["curriculum.kind"] != "none" and settings["curriculum.tasks"]:
        last = Task.read(settings["curriculum.tasks"][-1])
        if last.env:
            found["env"] = last.env
        found |= leaves({"env_kwargs": last.env_kwargs, "options": last.options})
        found["setting"] = last.setting
    return {key: str(x) for key, x in found.items() if x is not None and result.uses(key)}


def _name_tasks(results: Sequence[Result]) -> dict[Result, str]:
    tasks = {each: _task_of(each) for each in results}
    # A hook or a lambda may build another environment than the setting suggests.
    plain = [each for each in results if each.settings["curriculum.kind"] == "none"]
    for env, alike in grouped(plain, lambda each: tasks[each].get("env")).items():
        built = {each: name for each in alike if (name := each.provenance["environment"])}
        if env is None or "<" in env or len(set(built.values())) > 1:
            for each, name in built.items():
                tasks[each]["env"] = name
    names = {}
    for env, alike in grouped(results, lambda each: tasks[each].get("env", "unknown")).items():
        keys = dict.fromkeys(key for each in alike for key in tasks[each])
        varied = [key for key in keys if len({tasks[each].get(key) for each in alike}) > 1]
        for each in alike:
            own = [(key, tasks[each][key]) for key in varied if key in tasks[each]]
            words = [f"{key.removeprefix('env_kwargs.')}={value}" for key, value in own]
            names[each] = " ".join([env, *words])
    return names


def _name_methods(results: Sequence[Result], tasks: dict[Result, str]) -> dict[Result, str]:
    """A setting is part of a method's name if it tells apart two runs of one task."""
    swept = {key for each in results for key in each.varied}
    ignored = {*_NAMES, *_TASK_KEYS, *(_INERT - swept)}
    keys = dict.fromkeys([_TRAINER, "algorithm", *(k for each in results for k in each.settings)])
    columns = {
        key: _column(key, results)
        for key in keys
        if key not in ignored and key.partition(".")[0] not in ignored
    }
    places = [tasks[each] for each in results]
    varied = [
        key
        for key, column in columns.items()
        if not _decides([] if key in (_TRAINER, "algorithm") else [places], column)
    ]
    for key in reversed([each for each in varied if each not in (_TRAINER, "algorithm")]):
        column, others = columns[key], [columns[each] for each in varied if each != key]
        follows_algorithm = _decides([places, columns["algorithm"]], column)
        is_tuned_by_task = _decides([places, *others], column) and not _decides(others, column)
        if is_tuned_by_task or (follows_algorithm and _is_algorithms(key, results)):
            varied.remove(key)
    return {
        each: " ".join(
            value if key == _TRAINER else f"{key}={value}"
            for key in varied
            if (value := columns[key][row]) is not None
        )
        for row, each in enumerate(results)
    }


def _column(key: str, results: Sequence[Result]) -> list[str | None]:
    """Return each run's value, or None where it had no effect."""
    if key == _TRAINER:
        return [each.trainer for each in results]
    return [str(each.settings.get(key, _UNSET)) if each.uses(key) else None for each in results]


def _decides(causes: Sequence[Sequence[str | None]], column: Sequence[str | None]) -> bool:
    """Whether runs that agree in these columns agree in that one too."""
    rows = {row for row in zip(*causes, column, strict=True) if row[-1] is not None}
    return len(rows) == len({row[:-1] for row in rows})


def _is_algorithms(key: str, results: Sequence[Result]) -> bool:
    records = (each.provenance for each in results)
    return key in _preset_keys() or any(
        key in x["of_algorithm"] + x["own_options"] for x in records
    )


@cache
def _preset_keys() -> set[str]:
    presets = (read_preset(f"algorithm/{name}").settings for name in choices_of("algorithm"))
    return {key for preset in presets for key in leaves(preset)}


def _name_code(
    results: Sequence[Result], tasks: dict[Result, str], methods: dict[Result, str]
) -> dict[Result, str]:
    """Name the code of runs that nothing else tells apart."""
    names = dict.fromkeys(results, "")
    for alike in grouped(results, methods.__getitem__).values():
        by_task = grouped(alike, tasks.__getitem__).values()
        without = {BUILT_IN_CODE}
        if not all(each.provenance["code"] for each in alike):  # format 1 did not record it
            without.add(REGISTRATION)
        built_in = {each.built_in_code for each in alike if each.built_in_code}
        is_edited = len(built_in) > len(dict(built_in))  # within one version
        whole = {x: (x.own_code(without), is_edited and x.built_in_code) for x in alike}
        if all(len({whole[each] for each in members}) == 1 for members in by_task):
            continue
        for members in by_task:
            # Where it is not what differs, a task's own code must not give a method another name.
            codes = {x: (x.own_code({*without, REGISTRATION, "env"}), whole[x][1]) for x in members}
            if len(set(codes.values())) < len({whole[each] for each in members}):
                codes = whole
            names |= {each: f"code={digest(*codes[each])[:6]}" for each in members}
    return names
