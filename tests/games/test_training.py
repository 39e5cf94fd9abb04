"""Whole runs on games: policies, opponents, evaluation, loading and resuming."""

import csv
import importlib
import random

import numpy as np
import pettingzoo
import pyspiel
import pytest
import torch
from open_spiel.python.algorithms.exploitability import exploitability
from pettingzoo.utils.wrappers import MultiEpisodeEnv

from briskrl import Trainer, UserError, load_policy
from briskrl.envs.games.pettingzoo import ParallelGame
from briskrl.games.league import League
from tests.games.tasks import Nim, ParallelLedger, Signal, TurnLedger
from tests.helpers import Crash, KillAt, Watch, checkpoint_of, have_same_weights, timeless_rows

LEARNING = {
    "ppo_epoch": 2,
    "num_envs": 16,
    "rollout_steps": 16,
    "learning_rate": 5e-3,
    "eval_interval": 10**6,
}
NIM = "tests.games.tasks:Nim"


def test_self_play_learns_nim_though_a_loss_is_paid_on_the_opponents_turn(fit):
    opponents = ["random", "tests.games.tasks:perfect_nim"]
    summary = fit(env=NIM, num_frames=6000, self_play={"eval_opponents": opponents}, **LEARNING)
    assert summary["eval/first/win"] == 1 and summary["train/return"] == 0
    assert summary["eval/vs_perfect_nim/win"] == summary["eval/vs_perfect_nim/loss"] == 0.5
    assert summary["eval/win"] + summary["eval/draw"] + summary["eval/loss"] == pytest.approx(1)
    assert summary["best"] == summary["eval/return"] > 0

    policy, mask = load_policy(summary["dir"]), np.ones(2, np.int8)
    moves = [policy.predict({"pile": n, "action_mask": mask}, agent="first")[0] for n in (7, 4, 2)]
    assert moves == [0, 0, 1]
    assert policy.value({"pile": 3, "action_mask": mask}, agent="second") < -0.5
    batch = {"pile": np.array([2, 2]), "action_mask": np.int8([[1, 1], [1, 0]])}
    assert policy.predict(batch, agent="first")[0].tolist() == [1, 0]
    with pytest.raises(UserError, match="agent= one of first, second"):
        policy.predict(batch)

    # The saved run as an opponent, which from the first seat cannot be beaten.
    against = {"eval_opponents": [str(summary["dir"])]}
    again = fit(mode="eval", load_path=summary["dir"], self_play=against)
    with (again["dir"] / "episodes.csv").open() as file:
        found = {(x["agent"], x["opponent"], x["outcome"]) for x in csv.DictReader(file)}
    assert found == {("first", "run0", "win"), ("second", "run0", "loss")}


@pytest.mark.slow
def test_agents_with_other_spaces_get_their_own_policies_and_learn_together(fit):
    watch, critic = Watch(), {"central_critic": True}
    summary = fit(env=Signal, num_frames=5000, multi_agent=critic, callbacks=[watch], **LEARNING)
    assert list(watch.run.agents) == ["speaker", "listener"]
    assert summary["eval/speaker/return"] == summary["eval/listener/return"] == 1
    assert summary["train/speaker/return"] > 0.7 and "eval/win" not in summary
    assert {"loss/speaker/policy", "loss/listener/policy", "loss/policy"} <= summary.keys()

    policy = load_policy(summary["dir"] / "best.pt")
    for bit in (0, 1):
        word, _ = policy.predict(bit, agent="speaker_0")
        heard = np.float32(np.arange(3) == word)
        assert (policy.predict(heard, agent="listener_0")[0][0] > 0) == bit
    assert policy.value(0, agent="speaker_0", global_state=[0]) > 0.5
    with pytest.raises(UserError, match="global_state"):
        policy.value(0, agent="speaker_0")
    assert fit(mode="eval", env=Signal, load_path=summary["dir"])["eval/return"] == 1
    fit(mode="export", load_path=summary["dir"], log_dir=summary["dir"])
    assert len(list(summary["dir"].glob("policy_*.onnx"))) == 2


def test_only_the_critic_sees_the_state(fit):
    watch = Watch()
    fit(env=ParallelLedger, multi_agent={"central_critic": True}, num_frames=1, callbacks=[watch])
    fields = {"vector": torch.randn(2, 8), "mask": torch.ones(2, 3).bool()}
    fields["vector"][1, :6] = fields["vector"][0, :6]
    policy, values, _ = watch.run.agent(fields, torch.zeros(2, 0), torch.zeros(2).bool())
    assert torch.equal(*policy.heads[0]) and values[0] != values[1]


@pytest.mark.parametrize(
    ("policies", "expected"),
    [
        ("separate", {"a_0": ["a_0"], "a_1": ["a_1"], "a_2": ["a_2"]}),
        ({"late": "*_2"}, {"a": ["a_0", "a_1"], "late": ["a_2"]}),
        ({"a": ["a_1", "a_0"]}, {"a": ["a_0", "a_1"], "a_2": ["a_2"]}),
    ],
)
def test_hooks_build_each_policy(fit, policies, expected):
    built = {}

    class Noting(Trainer):
        @classmethod
        def build_agent(cls, envs):
            built[envs.policy] = envs.agents
            return super().build_agent()

    quick = {"num_frames": 1, "backend": "torch", "ppo_epoch": 1}
    folder = fit(Noting, env=TurnLedger, multi_agent={"policies": policies}, **quick)["dir"]
    assert built == expected
    built.clear()
    Noting.load_policy(folder)
    assert built == expected


def test_a_game_counts_once_however_large_the_side(fit):
    class Uneven(ParallelLedger):
        def pay(self, agent):
            return float(agent == "a_1") - 0.5

        def draw_ends(self):
            return dict.fromkeys(self.agents, True), dict.fromkeys(self.agents, False)

    teams = {"policies": {"alone": "a_1"}}
    opponent = {"opponent": "random"}
    summary = fit(
        env=Uneven, multi_agent=teams, self_play=opponent, eval_interval=10**6, ppo_epoch=1
    )
    assert (summary["eval/win"], summary["eval/return"]) == (0.5, 0)
    assert summary["train/win"] == pytest.approx(0.5, abs=0.08)


def test_no_reward_is_lost_where_a_wrapper_joins_several_rounds(fit):
    watch = Watch()
    fit(env=lambda: MultiEpisodeEnv(Nim(1), 3), num_frames=1, callbacks=[watch])
    assert {(each.agent, each.return_) for each in watch.episodes} == {("first", 3), ("second", -3)}


def test_rewards_that_last_does_not_give_are_refused(fit, capsys):
    class Forgetful(Nim):
        def step(self, action):
            super().step(action)
            self._cumulative_rewards = dict.fromkeys(self.agents, 0)

    fit(env=Nim, num_frames=1, self_play={"share": 0.5})
    said = capsys.readouterr().err
    assert "last()" not in said and "nothing uses self_play.share" in said
    with pytest.raises(UserError, match=r"but last\(\) gives 0"):
        fit(env=Forgetful, num_frames=1)
    assert fit(env=Forgetful, num_frames=1, env_conventions=False)["status"] == "finished"


RESUMED = {
    "pool": {
        "env": TurnLedger,
        "recurrent": True,
        "recurrent_size": 4,
        "observe_previous_action": True,
        "self_play": {"pool_size": 2, "interval": 64, "sampling": "prioritized", "kl_coef": 0.1},
    },
    "policies": {
        "env": ParallelLedger,
        "multi_agent": {"policies": {"late": "a_2"}, "central_critic": True},
        "self_play": {"opponent": "random", "share": 0.5},
        "schedule": {"learning_rate": "linear"},
    },
    "poker": {"env": "openspiel:leduc_poker", "self_play": {"kl_coef": 1, "kl_interval": 96}},
    "dqn": {"env": TurnLedger, "algorithm": "dqn", "replay_buffer": {"start": 32, "size": 600}},
    "alphazero": {
        "env": "openspiel:tic_tac_toe",
        "algorithm": "alphazero",
        "search": {"simulations": 6},
        "replay_buffer": {"start": 32, "size": 100},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMED)
def test_a_resume_is_exact_also_in_other_processes(fit, tmp_path, name):
    settings = {"rollout_steps": 8, "minibatch_size": 8, "hidden_size": 16, **RESUMED[name]}
    settings |= {
        "save_interval": 100,
        "log_interval": 100,
        "eval_interval": 300,
        "eval_episodes": 3,
    }
    if "algorithm" not in settings:
        settings["ppo_epoch"] = 2
    whole, parts = fit(**settings)["dir"], tmp_path / "parts"
    with pytest.raises(Crash):
        fit(**settings, log_dir=parts, callbacks=[KillAt(270)])
    fit(**settings, log_dir=parts, callbacks=[], num_workers=2 * (name in ("pool", "alphazero")))
    assert have_same_weights(whole, parts)
    assert timeless_rows(whole) == timeless_rows(parts)


def test_the_pool_keeps_the_newest_snapshots_as_they_were(fit):
    weights = {}

    class Keep(Watch):
        def on_update(self, run, metrics):
            weights[run.frames] = run.agent.actor[0].weight.detach().clone()

    summary = fit(
        env=Nim,
        num_frames=1408,
        self_play={"pool_size": 3, "interval": 256},
        eval_interval=10**6,
        callbacks=[Keep()],
    )
    league = checkpoint_of(summary["dir"])["sampler"]["league"]
    assert list(league["standings"]) == [4, 5, 6]
    for key in league["standings"]:
        saved = league["snapshots"][key]["first"]["actor.0.weight"]
        assert torch.equal(saved, weights[256 * (key - 1)])
    assert summary["eval/rating"] == league["rating"] != 0


def test_a_prioritized_pool_prefers_whoever_wins_and_the_rating_finds_the_gap(fit):
    watch = Watch()
    pool = {"pool_size": 2, "interval": 128, "sampling": "prioritized", "share": 1}
    fit(env=Nim, num_frames=256, self_play=pool, callbacks=[watch])
    league: League = watch.run.policies.league
    met, generator = [], random.Random(0)

    class Table:
        def seat(self, game, side, opponent):
            met.append(opponent)

    for _ in range(4000):  # the first beats the policy one time in ten, and the second in four
        league.seat(Table(), 0)
        league.record(met[-1], "loss" if generator.random() < (0.1, 0.25)[met[-1] - 1] else "win")
    assert met.count(2) / met.count(1) == pytest.approx(2.5, rel=0.25)
    assert 400 * np.log10(3) < league.rating < 400 * np.log10(9)


def test_a_function_gets_what_it_names_and_may_not_cheat(fit):
    def first_legal(observation, agent, action_mask, state):
        assert agent == f"player_{state.current_player()}"
        assert observation["observation"].ravel().tolist() == state.observation_tensor()
        assert np.flatnonzero(action_mask).tolist() == state.legal_actions()
        return state.legal_actions()[0]

    game = {"env": "openspiel:tic_tac_toe", "num_frames": 1, "backend": "torch"}
    assert "train/win" in fit(**game, self_play={"opponent": first_legal})
    for action, message in ((0, "its mask .* forbids"), (9, "not in Discrete"), ("a", "not in")):
        with pytest.raises(UserError, match=message):
            fit(**game, self_play={"opponent": lambda _, action=action: action})


@pytest.mark.slow
def test_kuhn_poker_gets_less_exploitable_by_openspiels_own_measure(fit):
    settings = {"num_envs": 64, "rollout_steps": 16, "minibatch_size": 256, "num_frames": 30_000}
    summary = fit(experiment="kuhn_poker", **settings, learning_rate=5e-3)
    policy, game = load_policy(summary["dir"] / "checkpoint.pt"), pyspiel.load_game("kuhn_poker")
    assert exploitability(game, policy) < 0.2  # uniform play's is 0.458
    assert summary["loss/reference_kl"] > 0 and summary["backend"] == "fused"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "has_opponent"),
    [
        ("pettingzoo:classic/connect_four-v3", True),
        ("pettingzoo:classic/rps-v2", True),
        ("pettingzoo:mpe/simple_speaker_listener", False),
        ("openspiel:goofspiel(num_cards=3)", True),
        ("openspiel:tiny_hanabi", False),
    ],
)
def test_real_games_train_and_are_judged_by_their_kind(fit, env, has_opponent):
    summary = fit(env=env, num_frames=1, eval_interval=1, eval_episodes=2, backend="torch")
    assert ("eval/win" in summary) == has_opponent


@pytest.mark.slow
def test_a_game_may_be_given_as_an_object_and_checked(fit):
    game = pettingzoo.make("aec", "classic/tictactoe-v3")
    summary = fit(env=game, num_envs=1, num_frames=96, eval_interval=32, eval_episodes=2)
    game.reset()
    action, _ = load_policy(summary["dir"]).predict(game.observe("player_1"), agent="player_1")
    assert game.action_space("player_1").contains(action)
    findings = fit(env=NIM, mode="check")["findings"]
    assert "ok game: 2 agents, who take turns and are opposed, with masks." in findings


@pytest.mark.slow
def test_a_curriculum_reaches_the_game_and_a_video_shows_it(fit, capsys, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    watch, tasks = Watch(), [{"setting": 1}, {"env_kwargs": {"pile": 9}}]
    summary = fit(
        env=NIM,
        curriculum={"kind": "staged", "tasks": tasks, "window": 10, "threshold": 0.4},
        success_return=1,
        render_eval=True,
        eval_interval=10**6,
        callbacks=[watch],
    )
    assert {each.length for each in watch.episodes if each.task == tasks[0]} == {0, 1}
    assert min(each.length for each in watch.episodes if each.task == tasks[1]) >= 2
    assert len(list(summary["dir"].glob("videos/*.mp4"))) == 2
    assert "played differently" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1", "self_play": {"pool_size": 3}}, "pool_size=3 needs a game"),
        ({"env": "pettingzoo:classic/conect_four-v3"}, "Did you mean classic/connect_four-v3"),
        ({"env": "openspiel:kun_poker"}, "Did you mean kuhn_poker"),
        ({"multi_agent": {"policies": {"x": "third"}}}, "third, which is no agent"),
        ({"multi_agent": {"policies": {"x": "*", "y": "first"}}}, "first is in two policies"),
        ({"env": Signal, "multi_agent": {"policies": {"x": "*"}}}, "their spaces differ"),
        ({"multi_agent": {"central_critic": True}}, r"central critic reads the game's state\(\)"),
        ({"self_play": {"opponent": "randon"}}, "Did you mean random"),
        ({"self_play": {"opponent": lambda action_mask: 0}}, "take the observation first"),
        ({"frame_stack": 2}, "frame_stack .* apply to one agent"),
        ({"vec_env": "dummy"}, "Leave vec_env out"),
        ({"stagger_steps": 5}, "is for one agent"),
        ({"search": {"simulations": 5}}, "It is for alphazero"),
        (
            {"algorithm": "dqn", "multi_agent": {"policies": "separate"}},
            "one replay buffer",
        ),
    ],
)
def test_what_cannot_work_is_refused(fit, settings, message):
    with pytest.raises(UserError, match=message):
        fit(**{"env": Nim, **settings})


def test_a_run_on_one_agent_records_no_key_of_games(fit):
    assert "self_play" not in (fit(num_frames=1)["dir"] / "config.yaml").read_text()


@pytest.mark.parametrize("name", ["mpe/simple_spread-v4", "mpe/simple_world_comm-v3"])
def test_a_stock_game_is_stepped_as_its_parallel_wrapper_would(name):
    importlib.import_module("mpe2")
    ours, theirs = (pettingzoo.make("parallel", name) for _ in range(2))
    game = ParallelGame(ours)
    assert game._step != ours.step
    for seed in range(2):
        ours.reset(seed=seed)
        theirs.reset(seed=seed)
        while theirs.agents:
            actions = {key: len(key) * seed % 5 for key in theirs.agents}
            np.testing.assert_equal(game._step(actions), theirs.step(actions))
            assert ours.agents == theirs.agents


def test_a_turn_based_game_has_relu_unless_its_activation_is_chosen(tmp_path):
    class Plain(Trainer):
        @classmethod
        def build_agent(cls, activation="tanh"):
            return super().build_agent(activation=activation)

    def layers_of(name, trainer=Trainer, **settings):
        quick = {"num_frames": 1, "eval_interval": None, "use_wandb": False, "ppo_epoch": 1}
        trainer.train(**quick | settings, log_dir=tmp_path / name)
        policy = trainer.load_policy(tmp_path / name)
        agent = next(iter(getattr(policy, "policies", {"": policy}).values())).agent
        return {type(each).__name__ for each in agent.actor} - {"Linear"}

    nim = {"env": "examples.custom_game:Nim"}
    assert layers_of("default", **nim) == layers_of("default", num_frames=2000) == {"ReLU"}
    assert layers_of("given", **nim, activation="tanh") == {"Tanh"}
    assert layers_of("given", **nim, num_frames=2000) == {"Tanh"}
    assert layers_of("loaded", load_path=tmp_path / "given") == {"Tanh"}
    assert layers_of("trainer's", Plain, **nim) == {"Tanh"}
    assert layers_of("no game") == {"Tanh"}


@pytest.mark.slow
def test_tic_tac_toe_hardly_loses_to_random_play_at_the_defaults():
    judged = {"eval_interval": 10**6, "eval_episodes": 500, "eval_num_envs": 50}
    summary = Trainer.train(
        env="openspiel:tic_tac_toe", entropy_coef=0.05, use_wandb=False, **judged
    )
    assert summary["eval/loss"] < 0.03
