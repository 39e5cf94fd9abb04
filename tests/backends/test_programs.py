"""Generated programs give backend=torch's weights. Only a rare, late and hidden change may stop."""

import pytest

from tests.backends.programs import Program, verdict

QUICK_PROGRAMS = [each for each in map(Program.drawn, range(40)) if each.time != "late"]
QUICK_PROGRAMS += [
    Program("sac", "dropout", "forward hook", "product", "environment", "once"),
    Program("ppo", "cycle", "forward hook", "limit", "on_update", "always"),
    Program("ppo", "chain_map", "gradient hook", "branch", "itself", "always"),
    Program("ppo", "new_parameter", "loss", "limit", "optimizer hook", "once"),
    Program("ppo", "default_argument", "forward hook", "product", "itself", "now and then"),
    Program("ppo", "replaced_method", "gradient hook", "branch", "environment", "now and then"),
    Program("ppo", "set_of_numbers", "loss", "limit", "environment", "late"),
]


@pytest.mark.slow
@pytest.mark.parametrize("program", QUICK_PROGRAMS, ids="-".join)
def test_a_program_agrees(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    word, evidence = verdict(program)
    assert word in ("fused", "in PyTorch"), evidence


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["ppo", "sac", "reward model"])
def test_an_ordinary_change_is_followed_on_the_tape_however_late(learner):
    program = Program(learner, "namespace", "loss", "product", "on_update", "late")
    assert verdict(program)[0] == "fused"
