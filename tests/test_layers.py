"""Packages import downwards only, and what workers run imports no torch."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict

import pytest

from briskrl.algorithm import BUILT_IN
from briskrl.checkout import MODULES
from tests.helpers import ROOT

# From the top. A package or module may import only those on later lines.
LAYERS = """
    __init__ __main__
    trainer compare runs workspace zoo
    search
    studies
    callbacks
    app
    export algorithms
    ppo algorithm
    games rewards
    learner
    policies config
    policy curricula replay
    sampling
    backends reporting datasets
    settings acting interfaces as_in_sb3 memory
    storage
    agents
    cluster
    networks envs optimizers
    distributed
    rollouts
    spaces seeding minibatches stage
    imports extras episodes devices other_names
    fingerprints migrations
    checkout clock cores credentials definitions errors state
"""
DEPTH = {name: n for n, line in enumerate(LAYERS.splitlines()) for name in line.split()}
SOURCES = {ROOT / f"{name}.py": name for name in MODULES} | {
    path: path.relative_to(ROOT / "briskrl").parts[0].removesuffix(".py")
    for path in (ROOT / "briskrl").rglob("*.py")
}


def imported_by(path):
    """Yield each absolute name, also from inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_part_has_a_layer():
    assert set(SOURCES.values()) == DEPTH.keys()


def test_packages_import_downwards_only():
    edges = {
        (own, name.split(".")[1])
        for path, own in SOURCES.items()
        for name in imported_by(path)
        if name.startswith("briskrl.")
    }
    assert ("app", "sampling") in edges
    assert not {(own, other) for own, other in edges if own != other and DEPTH[own] >= DEPTH[other]}


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["briskrl", *(each for each in parts if each not in ("briskrl", "__init__"))])


@pytest.mark.slow
@pytest.mark.parametrize("depth", [3, 4, 5], ids=["in packages", "in subpackages", "all modules"])
def test_there_is_no_cycle(depth):
    paths = {module_name(path): path for path in SOURCES if module_name(path) != "briskrl"}
    needs = defaultdict(set)
    for name, path in paths.items():
        found = {x if x in paths else x.rpartition(".")[0] for x in imported_by(path)} & {*paths}
        own, *others = (tuple(each.split(".")[:depth]) for each in (name, *found))
        if own[:3] != ("briskrl", "backends", "checks"):  # it names a type of the tape's
            needs[own] |= set(others) - {own}
    assert ("briskrl", "envs", "contract") in needs["briskrl", "envs", "pool"]
    graphlib.TopologicalSorter(needs).prepare()  # it raises on a cycle


def test_the_application_knows_no_algorithm_but_ppo():
    names = re.compile(
        rf"(?<![a-z])({'|'.join(BUILT_IN.keys() - {'ppo'})})(?![a-z])", re.IGNORECASE
    )
    paths = [x for x in SOURCES if SOURCES[x] in ("trainer", "app", "settings")]
    for path in paths:
        assert not names.findall(path.read_text()), path
        assert not [x for x in imported_by(path) if x.startswith("briskrl.algorithms")], path
    assert len(paths) > 50 and names.search("dqn_tau")


def test_the_bare_names_are_left_to_users():
    for path in SOURCES:
        assert not {name.partition(".")[0] for name in imported_by(path)} & {*MODULES, "conf"}, path


def test_what_workers_run_needs_no_torch():
    modules = "envs.worker_main", "sampling.worker_collector", "sampling.asynchronous.worker"
    modules += "games.search_service", "backends.tape.chunked"
    code = "".join(f"import briskrl.{name}\n" for name in modules)
    subprocess.run(
        [sys.executable, "-c", f"{code}import sys; sys.exit('torch' in sys.modules)"], check=True
    )
