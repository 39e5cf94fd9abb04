"""The layers are the same for the command line, `main` and `train`."""

import gc
import shutil
import sys
from collections import OrderedDict
from pathlib import Path

import hydra
import pytest
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf, open_dict

from briskrl import Trainer, UserError, load_policy, train
from briskrl.app.configuration import configure
from briskrl.app.routing import hook
from briskrl.settings import command_line, composition, presets
from briskrl.settings.composition import from_keywords
from briskrl.settings.stored_form import stored
from tests.helpers import QUICK, ROOT, arguments, checkpoint_of

pytestmark = pytest.mark.filterwarnings("ignore:.*CartPole-v0 is out of date")


@pytest.fixture(autouse=True)
def conf(tmp_path, monkeypatch):
    """A copy of conf/ that takes its place, and that a test may edit."""
    folder = shutil.copytree(ROOT / "conf", tmp_path / "conf")
    for module in (command_line, composition, presets):
        monkeypatch.setattr(module, "CONF", folder)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(sys, "argv", ["trainer.py"])
    return folder


@pytest.fixture(autouse=True)
def _one_update(monkeypatch):
    """These tests read a run's settings, and nothing that it has learnt."""
    for key, value in {"num_frames": 1, "backend": "torch"}.items():
        monkeypatch.setitem(QUICK, key, value)


def add_defaults(conf, text):
    with (conf / "config.yaml").open("a") as file:
        file.write(text)


def add_preset(conf, name, text):
    (conf / f"experiment/{name}.yaml").write_text(f"# @package _global_\n{text}")


def by_command_line(trainer=Trainer, words=(), **settings):
    sys.argv[1:] = [*arguments(**settings), *words]
    trainer.cli()


def composed(settings, **options):
    with initialize_config_dir(str(presets.CONF), version_base="1.3"):
        return compose("config", arguments(**settings), **options)


def by_main(**settings):
    Trainer.main(composed(settings))


def by_main_with_record(**settings):
    Trainer.main(composed(settings, return_hydra_config=True))


def by_mapping(**settings):
    Trainer.main(QUICK | settings)


def by_train(**settings):
    train(**QUICK | settings)


def by_own_app(text, function=Trainer.main, **settings):
    Path("app.yaml").write_text(f"{text}\n{OmegaConf.to_yaml(QUICK)}")
    sys.argv[1:] = [f"++{key}={value}" for key, value in settings.items()]
    hydra.main(str(Path.cwd()), "app", version_base="1.3")(lambda cfg: function(cfg))()


EXACT_WAYS = [by_command_line, by_main_with_record, by_mapping, by_train]
every_way = pytest.mark.parametrize("way", [*EXACT_WAYS, by_main])
exact_ways = pytest.mark.parametrize("way", EXACT_WAYS)


def trained(way, *args, log_dir="new", **settings):
    """Return the settings that a run would have. None is started."""
    found = {}

    def run(cls, *, router):
        found.update(stored(router.config))
        return {}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "run", classmethod(hook(run)))
        way(*args, log_dir=log_dir, **settings)
    return found


def assert_has(settings, **expected):
    assert {key: settings[key] for key in expected} == expected


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    by_train(env="CartPole-v0", hidden_size=8, log_dir=folder)
    return folder


@pytest.mark.slow
@every_way
@pytest.mark.parametrize(
    "given", [{"experiment": "cartpole"}, {"env": "CartPole-v1"}, {"config_file": "a.yaml"}]
)
def test_a_defaults_value_wins_over_a_loaded_run(way, given, old):
    Path("a.yaml").write_text("env: CartPole-v1")
    assert_has(trained(way, load_path=old, **given), env="CartPole-v1", hidden_size=8)


@pytest.mark.parametrize("head", ["", "defaults: [schema, _self_]\n"])
def test_a_defaults_value_in_a_users_app_wins_over_a_loaded_run(head, old):
    settings = trained(by_own_app, f"{head}env: CartPole-v1\nenv_kwargs:", load_path=old)
    assert_has(settings, env="CartPole-v1", hidden_size=8)


def test_a_users_app_lies_under_the_file_and_its_command_line_over():
    Path("a.yaml").write_text("gamma: 0.5\nseed: 5")
    text = "defaults: [schema, _self_]\ngamma: 0.7\nconfig_file: a.yaml"
    assert_has(trained(by_own_app, text, seed=0), gamma=0.5, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words", "expected"),
    [
        ("", ["experiment=sb3_a2c"], {"algorithm": "a2c", "optimizer": "rmsprop"}),
        ("", ["experiment=dqn_cartpole"], {"algorithm": "dqn", "num_envs": 1}),
        ("gamma: 0.5", ["algorithm=sac"], {"algorithm": "sac", "hidden_size": 128, "gamma": 0.5}),
        ("algorithm: examples.pqn:PQN", [], {"algorithm": "examples.pqn:PQN", "num_envs": 32}),
        ("algorithm: examples.pqn:PQN", ["algorithm=ppo"], {"algorithm": "ppo", "num_envs": 8}),
    ],
)
def test_a_users_app_with_our_presets_chooses_the_algorithm_as_we_do(line, words, expected):
    def by_app(log_dir):
        head = "defaults: [schema, {experiment: null}, {algorithm: ppo}, _self_]"
        Path("app.yaml").write_text(f"{head}\nhydra: {{searchpath: [pkg://briskrl.conf]}}\n{line}")
        sys.argv[1:] = words
        hydra.main(str(Path.cwd()), "app", version_base="1.3")(lambda cfg: Trainer.main(cfg))()

    assert_has(trained(by_app), **expected)


def test_a_plain_copy_of_a_composed_config_does_not_give_its_defaults(old):
    Path("a.yaml").write_text("gamma: 0.5")
    cfg = composed({"load_path": old, "config_file": "a.yaml", "log_dir": "new"})
    Trainer.main(OmegaConf.to_container(cfg, resolve=True))
    assert_has(checkpoint_of("new")["settings"], env="CartPole-v0", gamma=0.5)


@every_way
def test_a_key_in_config_yaml_is_a_default(way, conf, old):
    add_defaults(conf, "gamma: 0.5\nhidden_size: 16\nnum_minibatches: 2\nsuccess_return: 9\n")
    add_defaults(conf, "curriculum: {kind: staged, tasks: [{env: CartPole-v1}]}\n")
    assert_has(trained(way, log_dir="a"), gamma=0.5, hidden_size=16, curriculum_kind="staged")
    settings = trained(way, load_path=old, minibatch_size=32)
    assert_has(settings, gamma=0.5, hidden_size=8, curriculum_kind="none", num_minibatches=None)


@every_way
def test_a_preset_may_build_on_another(way, conf):
    add_preset(conf, "mine", "defaults: [cartpole, _self_]\ngamma: 0.5")
    assert_has(trained(way, experiment="mine"), gamma=0.5, learning_rate=1e-3)


@pytest.mark.slow
@every_way
def test_a_default_choice_applies_until_another_is_made(way, conf):
    file = conf / "config.yaml"
    file.write_text(file.read_text().replace("algorithm: ppo", "algorithm: a2c"))
    assert_has(trained(way, log_dir="a"), algorithm="a2c", optimizer="rmsprop")
    assert_has(trained(way, log_dir="b", algorithm="ppo"), algorithm="ppo", optimizer="adam")
    Path("a.yaml").write_text("algorithm: ppo")
    assert_has(trained(way, config_file="a.yaml"), algorithm="ppo", optimizer="adam")


def test_conf_does_not_change_a_loaded_policy(conf, old):
    file = conf / "config.yaml"
    file.write_text(file.read_text().replace("experiment: null", "experiment: half_cheetah"))
    assert load_policy(old).predict([0.0] * 4) is not None


@exact_ways
def test_a_files_choices_are_composed_with_the_typed_ones(way, conf):
    add_preset(conf, "mine", "gamma: 0.5\nlearning_rate: 0.1\nentropy_coef: 0.1")
    Path("a.yaml").write_text("experiment: Mine\nentropy_coef: 0.2")
    settings = trained(way, log_dir="a", config_file="a.yaml", algorithm="a2c")
    assert_has(settings, gamma=0.5, learning_rate=7e-4, entropy_coef=0.2)
    settings = trained(way, config_file="a.yaml", experiment="cartpole")
    assert_has(settings, gamma=0.99, learning_rate=1e-3, entropy_coef=0.2)


@exact_ways
def test_a_typed_choice_sets_its_kind_over_the_file(way):
    Path("a.yaml").write_text("curriculum: {kind: staged, tasks: [{env: CartPole-v0}]}")
    assert_has(trained(way, config_file="a.yaml", curriculum="none"), curriculum_kind="none")


@pytest.mark.parametrize("way", [by_command_line, by_mapping, by_train])
def test_choices_take_any_case(way):
    assert_has(trained(way, algorithm="A2C"), algorithm="a2c", optimizer="rmsprop")


def test_a_preset_may_come_from_another_config_dir(tmp_path):
    (tmp_path / "more/experiment").mkdir(parents=True)
    add_preset(tmp_path / "more", "mine", "name: 1.10")
    assert_has(trained(by_command_line, words=["experiment=mine", "-cd", "more"]), name="1.10")


def test_main_may_read_change_and_remove_keys(conf, old):
    class Mine(Trainer):
        @classmethod
        def main(cls, cfg):
            with open_dict(cfg):
                cfg.gae_lambda = cfg.gamma * cfg.pop("share")
            cfg.env, cfg.entropy_coef = "CartPole-v1", 0.0
            return super().main(cfg)

    add_preset(conf, "mine", "share: 0.5\nentropy_coef: 0.1")
    settings = trained(by_command_line, Mine, experiment="mine", load_path=old)
    assert_has(settings, gae_lambda=0.495, env="CartPole-v1", entropy_coef=0, hidden_size=8)


TEXT = "name: 1.10\ngroup: 12:30\nlog_dir: 2024_01\nwandb:\n  entity: no\n  tags: [007, 1e3, on]\n"


@pytest.mark.slow
@exact_ways
@pytest.mark.parametrize("place", ["config_file", "preset", "config.yaml"])
def test_text_in_a_file_stays_as_typed(way, place, conf):
    if place == "config_file":
        Path("a.yaml").write_text(TEXT)
        way(config_file="a.yaml")
    elif place == "preset":
        add_preset(conf, "mine", TEXT)
        way(experiment="mine")
    else:
        add_defaults(conf, TEXT)
        way()
    settings = checkpoint_of("2024_01")["settings"]
    expected = {"name": "1.10", "group": "12:30", "wandb_entity": "no"}
    assert_has(settings, **expected, wandb_tags=["007", "1e3", "on"])
    assert_has(trained(by_train, config_file="2024_01/config.yaml"), **expected)


def test_text_in_a_sweep_stays_as_typed():
    words = ["-m", "name=1.10,true", "wandb.tags=[007, 'a,1,b',1.0]", "group=1${seed}"]
    by_command_line(words=words, log_dir="2024_01")
    for name in ("1.10", "true"):
        settings = checkpoint_of(f"2024_01/name={name}")["settings"]
        assert_has(settings, name=name, group="10", wandb_tags=["007", "a,1,b", "1.0"])


def test_a_subclasss_text_option_stays_as_typed():
    class Mine(Trainer):
        @classmethod
        def build_infos_aggregator(cls, first: str = "", second: str | None = None):
            return super().build_infos_aggregator()

    Path("a.yaml").write_text("first: 1.10")
    settings = trained(by_command_line, Mine, config_file="a.yaml", second="1.20")
    assert_has(settings, first="1.10", second="1.20")


EMPTY = "schedule:\n  # clip_param: linear\nenv_kwargs:\n  # a: 1\nwrappers:\n  # - a\n"


@every_way
def test_a_section_of_comments_is_empty(way, conf):
    Path("a.yaml").write_text(EMPTY)
    settings = trained(way, log_dir="a", experiment="cartpole", config_file="a.yaml")
    assert_has(settings, schedule_learning_rate="linear", env_kwargs={}, wrappers=[])
    add_preset(conf, "mine", EMPTY)
    assert_has(trained(way, experiment="mine"), schedule_clip_param="constant", env_kwargs={})


def test_the_command_line_fills_a_presets_empty_section(conf):
    add_preset(conf, "mine", EMPTY)
    settings = trained(by_command_line, experiment="mine", words=["schedule.clip_param=linear"])
    assert_has(settings, schedule_clip_param="linear")


def test_train_notices_an_edit_and_a_broken_preset(conf):
    for gamma in (0.5, 0.6):
        add_preset(conf, "mine", f"gamma: {gamma}")
        assert_has(trained(by_train, log_dir=str(gamma), experiment="mine"), gamma=gamma)
    add_preset(conf, "mine", "gamma: [")
    with pytest.raises(UserError, match=r"mine\.yaml"):
        by_train(experiment="mine")


def test_train_leaves_a_users_hydra_alone():
    def app(cfg):
        before = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
        by_train(experiment="cartpole", log_dir=cfg.log_dir)
        assert GlobalHydra.instance().hydra is before[0]
        assert HydraConfig.instance().cfg is before[1]

    assert_has(trained(by_own_app, "", app, gamma=0.5), gamma=0.99, learning_rate=1e-3)
    assert not GlobalHydra.instance().is_initialized()


def test_python_objects_stay_the_very_objects(conf):
    add_defaults(conf, "env_kwargs: {size: 1}\n")
    given = {"pair": (1, 2), "table": OrderedDict(a=1), "thing": object()}
    found = configure(Trainer, from_keywords({"env_kwargs": given})).config["env_kwargs"]
    assert found["size"] == 1
    assert all(found[key] is given[key] for key in given)


def test_the_keys_that_the_user_gave_are_known(conf):
    add_defaults(conf, "seed: 1\n")
    add_preset(conf, "mine", "gamma: 0.99")
    Path("a.yaml").write_text("num_processes: 8")
    given = from_keywords({"experiment": "mine", "config_file": "a.yaml", "ppo_epoch": 10})
    assert configure(Trainer, given).given - {"algorithm"} == {
        "gamma",
        "num_envs",
        "config_file",
        "ppo_epoch",
    }


@pytest.mark.parametrize("way", [by_command_line, by_train])
@pytest.mark.parametrize("head", ["", "\ufeff# @package _global_\r\n"], ids=["no header", "BOM"])
def test_a_preset_needs_no_header_that_hydra_can_read(way, head, conf):
    (conf / "experiment/mine.yaml").write_text(f"{head}gamma: 0.5\nseed: 3\nname: 1.10\n")
    assert_has(trained(way, experiment="mine", seed=4), gamma=0.5, seed=4, name="1.10")
