"""A user's own Hydra app, groups and options."""

import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from briskrl import Trainer, UserError
from briskrl.migrations import FIRST_KEYS
from briskrl.settings.layers import interpolate
from briskrl.settings.yaml_files import read_yaml
from tests import tasks
from tests.helpers import QUICK, ROOT, arguments, checkpoint_of, run_forked


def settings_in(folder):
    return checkpoint_of(folder)["settings"]


def test_a_part_of_a_config_may_refer_to_the_rest():
    own = {"log_dir": "a", "hidden_size": "${robot.widths}", "size": 16, "name": "x-${robot.name}"}
    own |= {"minibatch_size": "${.size}", "eval_steps": "${num_envs}"}
    cfg = OmegaConf.create({"robot": {"widths": [8, 4], "name": r"\${a}"}, "rl": QUICK | own})
    Trainer.main(cfg.rl)
    found = settings_in("a")
    assert (found["hidden_size"], found["minibatch_size"], found["eval_steps"]) == ([8, 4], 16, 4)
    assert interpolate(found)["name"] == "x-${a}"


@pytest.mark.slow
def test_the_example_project_sweeps_its_own_group_with_our_presets():
    quick = arguments(num_frames=1, minibatch_size=64)
    words = ["-m", "net=small,large", "experiment=acrobot", "pole.length=0.3", "log_dir=runs"]
    done = run_forked(*words, *quick, script=ROOT / "examples/project/train.py")
    assert done.returncode == 0, done.stderr
    large, small = map(settings_in, ["runs/net=large", "runs/net=small"])
    assert (small["width"], small["layer_norm"], small["pole_length"]) == (32, False, 0.3)
    assert (large["width"], large["depth"], large["layer_norm"]) == (128, 3, True)
    preset = read_yaml(ROOT / "conf/experiment/acrobot.yaml")
    assert large["env"] == preset["env"] and "nothing uses env" in done.stderr


class Sized(Trainer):
    @classmethod
    def build_agent(cls, width: int = 8, net_depth: int = 1):
        return super().build_agent(hidden_size=[width] * net_depth)

    @classmethod
    def initialize_curriculum(cls, first: int = 0):
        while True:
            yield first


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["+net=big", "net=big", "+net=flat"])
def test_a_group_in_a_config_dir_is_chosen(choice, monkeypatch):
    Path("mine/net").mkdir(parents=True)
    Path("mine/net/big.yaml").write_text("width: 5\ndepth: ${.half}\nhalf: 3\nactivation: relu")
    Path("mine/net/flat.yaml").write_text(
        "# @package _global_\nwidth: 5\nnet_depth: 3\nactivation: relu"
    )
    words = arguments(log_dir="a", num_frames=1, env="tests.tasks:Level")
    monkeypatch.setattr(sys, "argv", ["mine.py", "--config-dir", "mine", choice, *words])
    Sized.cli()
    assert [settings_in("a")[key] for key in ("width", "net_depth", "activation")] == [5, 3, "relu"]


def test_nested_settings_reach_the_hooks_that_name_their_keys(fit):
    env = {"_target_": "tests.tasks.Level", "able": 2}
    found = settings_in(
        fit(Sized, env=env, net={"width": 4, "depth": 2}, curriculum={"first": 1})["dir"]
    )
    assert (found["width"], found["net_depth"], found["first"]) == (4, 2, 1)
    assert (found["env"], found["env_kwargs"]) == ("tests.tasks:Level", {"able": 2})
    for settings, message in (
        ({"net": {"width": 4, "dept": 2}}, "Unknown key net.dept"),
        ({"env_kwarg": {"seed": 4}}, "Unknown key env_kwarg"),
        (
            {"actor": {"width": 4}, "critic": {"width": 5}},
            "critic.width sets width, which is also 4",
        ),
    ):
        with pytest.raises(UserError, match=message):
            fit(Sized, **settings)


def test_a_run_of_the_first_release_continues_without_its_text(fit):
    folder = fit(env=tasks.Errand, text_length=0)["dir"]
    state = torch.load(folder / "checkpoint.pt")
    del state["provenance"], state["probes"], state["layout"]["text_length"]
    state["settings"] = {k: v for k, v in state["settings"].items() if k in FIRST_KEYS}
    torch.save(state, folder / "checkpoint.pt")
    assert fit(env=tasks.Errand, mode="eval", load_path=folder)["status"] == "finished"
    assert fit(env=tasks.Errand, log_dir=folder, num_frames=1024)["frames"] == 1024
    assert settings_in(folder)["text_length"] == 0
