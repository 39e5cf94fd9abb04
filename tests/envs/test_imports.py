"""The modules of briskrl.envs, and its subpackages, import each other in no cycle."""

from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.helpers import ROOT
from tests.test_layers import imported_by


@pytest.mark.parametrize("depth", [1, 2], ids=["subpackages", "modules"])
def test_there_is_no_cycle(depth):
    folder, needs = ROOT / "briskrl" / "envs", defaultdict(set)
    for path in folder.rglob("*.py"):
        own = tuple(x for x in path.relative_to(folder).with_suffix("").parts if x != "__init__")
        names = (name for name in imported_by(path) if name.startswith("briskrl.envs."))
        needs[own[:depth]] |= {tuple(name.split(".")[2:-1][:depth]) for name in names}
        needs[own[:depth]].discard(own[:depth])
    assert ("contract",) in needs["pool",]
    TopologicalSorter(needs).prepare()
