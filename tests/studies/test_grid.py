"""A grid's job is found by its settings."""

import shutil
from pathlib import Path

import pytest
import yaml

from briskrl import Callback
from briskrl.settings.hydra_job import folder_name
from tests.helpers import have_same_weights, summary_of

pytestmark = pytest.mark.slow


def trained(folder="g"):
    return {x.parent.name: x.stat().st_mtime_ns for x in Path(folder).glob("*/checkpoint.pt")}


def new_since(before):
    now = trained()
    assert {name: now[name] for name in before} == before
    return sorted(now.keys() - before.keys())


@pytest.mark.parametrize("place", ["log_dir=g", "hydra.sweep.dir=g"])
def test_a_seed_a_task_or_a_method_trains_only_what_is_new(cli, place):
    cli("-m", place, seed=1)
    before = trained()
    assert "status" not in cli("-m", place, seed="0,1", env="Acrobot-v1,CartPole-v1")
    assert len(new_since(before)) == 3
    before = trained()
    assert "status" not in cli("-m", place, algorithm="a2c,ppo", env="CartPole-v1", seed="1")
    (name,) = new_since(before)
    assert yaml.safe_load(Path("g", name, "config.yaml").read_text())["algorithm"] == "a2c"


def test_another_fixed_setting_is_another_job_and_names_its_folder(cli):
    cli("-m", seed="1,2", gamma=0.9, log_dir="g")
    before = trained()
    cli("-m", seed="1,2", gamma=0.5, log_dir="g")
    cli("-m", seed="1,2", log_dir="g")
    names = [f"gamma={gamma},seed={seed}" for gamma in (0.5, "default") for seed in (1, 2)]
    assert new_since(before) == names
    before = trained()
    cli("-m", seed="1,2", gamma="0.5,0.9,0.99", log_dir="g")
    assert new_since(before) == []


def test_a_free_key_extends_a_job_unless_the_grid_varies_it(cli):
    cli("-m", seed="1,2", log_dir="g")
    cli("-m", seed="1,2", num_frames=640, log_dir="g")
    before = trained()
    assert [summary_of(f"g/{name}")["frames"] for name in before] == [640, 640]
    cli("-m", seed=1, num_frames="128,640", log_dir="g")
    assert new_since(before) == ["num_frames=128"]


def test_a_run_without_a_record_is_found_only_if_all_its_settings_agree(cli, fit):
    fit(seed=1, log_dir="g/alone")
    fit(seed=2, gamma=0.5, log_dir="g/other")
    before = trained()
    cli("-m", seed="1,2", log_dir="g")
    assert new_since(before) == ["seed=2"]


def test_a_job_that_failed_at_its_start_gives_up_its_folder(cli):
    assert "status 1" in cli("-m", seed="1,2", env="Nothing-v0", log_dir="g")
    cli("-m", seed="1,2", log_dir="g")
    assert sorted(each.name for each in Path("g").glob("*/")) == sorted(trained())


def test_a_jobs_folder_can_be_typed_back_in(cli):
    cli("-m", seed="1,2", gamma="0.5,0.9", log_dir="g")
    files = [f"g/gamma={gamma},seed=1/config.yaml" for gamma in (0.5, 0.9)]
    assert "status" not in cli("-m", config_file=files[0], seed="2,3", log_dir="one")
    assert have_same_weights("one/seed=2", "g/gamma=0.5,seed=2")
    assert "status" not in cli("-m", config_file=",".join(files), log_dir="two")
    assert len(trained("two")) == 2
    shutil.move("g", "moved")
    assert cli("-m", seed="1,2", gamma=0.9, log_dir="moved").count("A larger num_frames") == 2


def test_names_are_short_plain_and_distinct():
    values = ["a/" * 90 + "x", "b/" * 90 + "x", "[64, 64]", "{a: 'b c'}", "my.module:Maze", "é$(x)"]
    names = [folder_name({"env_kwargs.map": value, "seed": 1}) for value in values]
    assert len(set(names)) == len(values) and max(map(len, names)) <= 64
    assert not set("".join(names)) & set(" /[]{}'$():")
    assert names[4].startswith("map=Maze,seed=1-")


class Stops(Callback):
    def on_update(self, run):
        run.stop()


def test_a_repeated_grid_leaves_a_stopped_job_alone(cli):
    settings = {"seed": "1,2", "log_dir": "g", "callbacks": f"[{__name__}.Stops]"}
    cli("-m", **settings)
    before = trained()
    assert cli("-m", **settings).count("stopped at 128 frames. To continue it") == 2
    assert new_since(before) == []
    cli("-m", **settings | {"callbacks": "[]"})
    assert summary_of("g/seed=1")["status"] == "finished"
